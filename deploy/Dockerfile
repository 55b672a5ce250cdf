# eco-dist with vLLM, for Ray clusters and as a Slurm container. This file has not been built or run yet.
#   docker build -f deploy/Dockerfile -t eco-dist .
FROM python:3.14-trixie

# torch's wheels include CUDA's libraries. The base image has a compiler for Triton, and wget for KubeRay's probes.
COPY . /src
RUN pip install --no-cache-dir --constraint /src/scripts/constraints.txt '/src[gpu,4bit]' && rm -r /src

RUN useradd --create-home --uid 1000 eco
USER eco
WORKDIR /home/eco
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    VLLM_NO_USAGE_STATS=1
