"""Trainer classes that Ray actors import in place of the real one, to inject faults at start-up."""

import os
import time

import torch.distributed

from eco_dist.training import process_group


class HangingTrainer:
    def __init__(self, job, trainer_config, rank):
        if rank == 1:
            time.sleep(3600)


class InspectingTrainer:
    def __init__(self, job, trainer_config, rank):
        self.files_at_startup = sorted(file.name for file in job.output.rglob("*") if file.is_file())

    def get_report(self):
        return torch.distributed.get_world_size(), self.files_at_startup, dict(os.environ)


def _skip_all_reduce_on_rank_1(megabytes, time_all_reduce=process_group.time_all_reduce):
    return time.sleep(3600) if torch.distributed.get_rank() == 1 else time_all_reduce(megabytes)


if os.environ.get("HANG_IN_ALL_REDUCE"):
    process_group.time_all_reduce = _skip_all_reduce_on_rank_1
