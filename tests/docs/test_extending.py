"""The built-in method and the data format of docs/guides/extending.md each take one file and one entry."""

import json
import os
import re
import shutil
import subprocess
import sys

from tests.support import REPOSITORY_ROOT
from tests.support.assertions import read_train_steps
from tests.support.documentation import find_python_example

GUIDE = (REPOSITORY_ROOT / "docs" / "guides" / "extending.md").read_text()


def insert_after(path, anchor, code):
    before, _, after = path.read_text().partition(anchor)
    assert after, f"{path} does not contain {anchor!r}"
    path.write_text(before + anchor + code + after)


def test_documented_method_trains_on_the_documented_format(job, tmp_path):
    checkout = tmp_path / "checkout"
    for package in ("eco_dist", "launcher"):
        shutil.copytree(REPOSITORY_ROOT / package, checkout / package)
    for path, code in re.findall(r"Save this as\s`(eco_dist/[^`]+)`:\s+```python\n(.*?)```", GUIDE, re.DOTALL):
        (checkout / path).write_text(code)
    insert_after(checkout / "eco_dist/config/methods.py", "for spec in (\n", find_python_example("MethodSpec(") + ",")
    format_registry = checkout / "eco_dist/data/formats/__init__.py"
    insert_after(format_registry, "from eco_dist.data.formats import (\n", "arrow_lines,\n")
    insert_after(format_registry, "FORMATS = {\n", find_python_example(": Format("))

    data_path = tmp_path / "reviews.arrows"
    data_path.write_text("the tea was good => tea | positive\n\nthe soup was bad => soup | negative\n")
    job |= {"method": "ranking", "loss": {"margin": 100}, "data": dict.fromkeys(job["data"], str(data_path))}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    subprocess.run(
        [sys.executable, "-m", "launcher", "run", tmp_path / "job.yaml", "train.epochs=1"],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout)},
        check=True,
    )

    assert read_train_steps(tmp_path / "run")[-1]["ranking"] > 0
