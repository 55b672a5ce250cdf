"""The training workers: one DeepSpeed step, objectives as pure functions of log-probabilities, and their inputs."""
