# A 13B run on four GPUs under KubeRay. This manifest has not been run yet.
#
# It needs the image of deploy/Dockerfile, a ReadWriteMany volume claim `eco-shared`, and a secret:
#   kubectl create secret generic eco --from-file=hf-token
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: eco-13b
spec:
  # The job sets cluster.gpus, so it waits for the worker instead of falling back to the head's CPU.
  entrypoint: eco run a6000-13b cluster.address=auto output=/shared/runs/13b
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    # The operator generates the token, gives it to every pod, and sends it with its own requests to the dashboard.
    # It requires rayVersion for that, which should be the image's.
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-gpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: eco-dist
              env: &env
                - {name: HF_HOME, value: /shared/huggingface}
                - name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: eco, key: hf-token}}
              resources:
                limits: {cpu: 2, memory: 8Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: eco-shared}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: eco-dist
                env: *env
                resources:
                  limits: {cpu: 16, memory: 256Gi, nvidia.com/gpu: 4}
                volumeMounts: *mounts
            volumes: *volumes
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: eco-dist
