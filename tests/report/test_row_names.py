"""Row names show each setting in which the rows of a report differ."""

import json

import pytest

from eco_dist.report.rows import group_runs
from eco_dist.report.runs import find_runs
from tests.support.synthetic_runs import generate_reviews, write_synthetic_run

EXAMPLES = generate_reviews(4)
ONE_EPOCH_SFT = {"method": "sft", "rounds": 1}


@pytest.mark.parametrize("is_sweep", [False, True])
@pytest.mark.parametrize(
    ("jobs", "expected_names"),
    [
        ([ONE_EPOCH_SFT, {}], ["sft, train.epochs=1", "eco, train.epochs=2"]),
        ([ONE_EPOCH_SFT, {"rounds": 1}], ["sft", "eco"]),
        ([{"method": "sft"}, {"lora": {"rank": 64}}], ["sft, lora.rank=8", "eco, lora.rank=64"]),
        ([{"method": "sft"}, {"loss": {"comparison": "hinges"}}], ["sft", "eco, loss.comparison=hinges"]),
        ([{"method": "sft", "loss": {"weight": 3}}, {"method": "dpo"}, {}], ["sft", "dpo", "eco"]),
        ([{}, {"method": "loss.py:custom"}], ["eco", "loss.py:custom"]),
        (
            [{"method": "sft", "train": 8, "data": {"train": "a.csv", "limit": 8}}, {"data": {"train": "a.csv"}}],
            ["sft, data.limit=8", "eco, data.limit=None"],
        ),
    ],
)
def test_row_names_show_differing_settings(tmp_path, jobs, expected_names, is_sweep):
    for index, job in enumerate(jobs):
        write_synthetic_run(tmp_path / str(index), EXAMPLES, [[]] * len(EXAMPLES), **job)
    if is_sweep:
        runs = {str(index): {"variant": job.get("method", "eco")} for index, job in enumerate(jobs)}
        (tmp_path / "sweep.json").write_text(json.dumps({"runs": runs}))
    (group,) = group_runs(find_runs([tmp_path])[0], notes=[])
    assert [row.name for row in group.rows] == expected_names
