"""The schedulers that run submitted work: Slurm and Ray Jobs."""
