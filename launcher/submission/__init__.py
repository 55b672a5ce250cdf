"""The workloads that can be submitted, one module each, and the function that submits one to a back end."""

# `eco submitted` selects the workload by the name of its manifest. Any other name is a job file.
SWEEP_MANIFEST = "runs.json"
PREDICTION_MANIFEST = "prediction.json"
DIAGNOSTICS_MANIFEST = "doctor.json"
