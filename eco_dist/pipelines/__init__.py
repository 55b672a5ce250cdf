"""The driver-side logic of a run: `runner.py` launches the workers, and calls the pipeline of the job's method."""
