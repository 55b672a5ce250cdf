"""Which artifacts runs share, and the stability of stored cache keys."""

import tarfile
from pathlib import Path

import pytest

from eco_dist.planning.plan import Plan
from eco_dist.preprocessing.identity import compute_identity
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.preprocessing.prepared_job import prepare_job
from eco_dist.runs.record import RunRecord
from eco_dist.sweeps.cache_keys import CANDIDATES, DEV_SCORES, ROUNDS, WARMUP, compute_cache_keys
from eco_dist.training.trainer_config import TrainerConfig

CPU_PLAN = Plan("embedded", TrainerConfig(256), 0, 0, 1, 1, 1, {}, 0, 0, 0, 0)
# Computed by commit 543f59e, for the job of the format 1 fixture and CPU_PLAN.
STORED_CACHE_KEYS = {
    "warm-up": "f670a53ce300a12e420d5f63e454766c9d1b566d2fefee024130f9a6e96aa437",
    "dev scores": "e07f77fb05aa09f16fe8d4d318a33981040ecdace1db675492f7b90ae377681d",
    "rounds": "56900ec92d265c90ba9574fe1472f3ea5b42d53a36c213ddc9156c8d86dcf92b",
    "candidates": "b8091e095143c5bd24ffa7c68c50d40690c25f4ade6704568eb6dfd34a8cd53b",
}


@pytest.mark.parametrize(
    ("method", "override", "expected_shared_kinds"),
    [
        ("eco", "cluster.restarts=9", {WARMUP, DEV_SCORES, CANDIDATES, ROUNDS}),
        ("eco", "predict.beams=4", {WARMUP, CANDIDATES, ROUNDS}),
        ("eco", "predict.threshold=0.5", {WARMUP, CANDIDATES, ROUNDS}),
        ("eco", "loss.weight=9", {WARMUP, DEV_SCORES, CANDIDATES}),
        ("eco", "pairs.chain=random", {WARMUP, DEV_SCORES, CANDIDATES}),
        ("eco", "method=dpo", {WARMUP, DEV_SCORES, CANDIDATES}),
        ("eco", "train.epochs=9", {WARMUP, DEV_SCORES, CANDIDATES}),
        ("eco", "pairs.penalty=9", {WARMUP, DEV_SCORES}),
        ("eco", "generate.constrain=true", {WARMUP}),
        ("sft", "generate.constrain=true", {WARMUP, ROUNDS}),
        ("sft", "predict.penalty=9", {WARMUP, ROUNDS}),
        *(("eco", f"train.{setting}", set()) for setting in ("lr_scheduler=cosine", "warmup_ratio=0.1", "max_steps=9")),
        *(("eco", setting, set()) for setting in ("seed=1", "loss.log_prob=sum", "lora.rank=2", "data.limit=9")),
        *(("sft", setting, set()) for setting in ("loss.log_prob=sum", "train.learning_rate=1", "train.batch_size=1")),
    ],
)
def test_runs_share_exactly_the_artifacts_that_their_difference_cannot_affect(method, override, expected_shared_kinds):
    base_overrides = [f"method={method}", "loss.log_prob=mean", "generate.constrain=false", "predict.beams=2"]
    base_keys = compute_cache_keys(load_job("quickstart", base_overrides))
    changed_keys = compute_cache_keys(load_job("quickstart", [*base_overrides, override]))
    assert {kind for kind in base_keys if base_keys[kind] == changed_keys[kind]} == expected_shared_kinds


def test_cache_keys_equal_those_that_format_1_sweeps_stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "format-1")
    job = load_job("job.yaml", ["output=new"])
    new_identity = compute_identity(prepare_job(job))
    for identity in (RunRecord.read(Path("finished")).identity, new_identity):
        assert compute_cache_keys(job, identity, CPU_PLAN) == STORED_CACHE_KEYS

    for changed_setting in ({"train.max_steps": 9}, {"lora.target_modules": ["q_proj"]}):
        changed_keys = compute_cache_keys(job, new_identity | changed_setting, CPU_PLAN)
        assert not changed_keys.items() & STORED_CACHE_KEYS.items()
