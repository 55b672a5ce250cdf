import importlib.util
import os
import tempfile
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
if not os.environ.get("ECO_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
from hypothesis import settings

from tests.support import REPOSITORY_ROOT, cpu_vllm, tiny
from tests.support.requirements import skip_or_fail

pytest_plugins = ["tests.support.ray_cluster", "tests.support.slurm_cluster"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_ray_directory():
    """Give Ray its own directory, as the default may belong to another user. Socket paths need it to be short."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory:
        os.environ["RAY_TMPDIR"] = directory
        yield


@pytest.fixture
def public_data_directory():
    directory = os.environ.get("ECO_DATA_DIR")
    if not directory or not Path(directory, "e2e").is_dir():
        skip_or_fail("the public datasets in ECO_DATA_DIR")
    return Path(directory)


@pytest.fixture
def importable_test_modules(monkeypatch):
    """Let actors import the modules under tests/."""
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT), prepend=os.pathsep)


@pytest.fixture
def vllm_on_cpu(monkeypatch, importable_test_modules):
    """Set the environment that runs vLLM on a CPU, and return the job's `generate` section."""
    if not importlib.util.find_spec("vllm"):
        skip_or_fail("vLLM, which scripts/test installs")
    for name, value in cpu_vllm.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    options = cpu_vllm.OPTIONS | {
        "kv_cache_memory_bytes": 1 << 26,
        "max_num_batched_tokens": 128,  # so that prompts are prefilled in chunks
        "max_num_seqs": 8,  # so that request slots are reused
    }
    return {"engine": "vllm", "vllm": options}


@pytest.fixture(scope="session")
def base_job(tmp_path_factory):
    """Return a job without `output`, whose runs can be compared numerically: fp32, no dropout, a large Adam epsilon.

    Its 25 training examples leave a final batch of one.
    """
    directory = tmp_path_factory.mktemp("inputs")
    template = directory / "prompt.jinja"
    template.write_text("Review: {{ text }}")
    split_sizes = {"train": 25, "dev": 8, "test": 10}
    return {
        "model": {
            "name": str(tiny.save_partially_trained_model(directory / "model", template.read_text())),
            "dtype": "float32",
        },
        "data": {
            split: str(tiny.write_jsonl(directory / f"{split}.jsonl", tiny.generate_reviews(size, seed=size)))
            for split, size in split_sizes.items()
        },
        "prompt": {"template": str(template)},
        "lora": {"dropout": 0},
        "train": {"epochs": 2, "batch_size": 8, "learning_rate": 2e-3, "adam_epsilon": 1e-3},
        "pairs": {"penalty": 1.5, "every": 1},
        "predict": {"beams": 1},  # the last digit of a vote's confidence depends on the layout
    }


@pytest.fixture(scope="session")
def encoder_directory(tmp_path_factory):
    return tiny.save_random_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def job(base_job, tmp_path):
    return base_job | {"output": str(tmp_path / "run")}


@pytest.fixture(scope="session")
def finished_run_directory(base_job, tmp_path_factory):
    """Run `base_job` in one process, and return its run directory."""
    import eco_dist

    directory = tmp_path_factory.mktemp("finished")
    eco_dist.run(base_job | {"output": str(directory)})
    return directory


@pytest.fixture
def interrupt_on_event(monkeypatch):
    """Return a function `(event_name, **fields)` that makes the next matching event raise KeyboardInterrupt."""
    from eco_dist.runs.events import EventLog

    original_append = EventLog.append

    def set_trigger(event_name, **expected_fields):
        def append_and_interrupt(self, event, **fields):
            original_append(self, event, **fields)
            if event == event_name and expected_fields.items() <= fields.items():
                monkeypatch.setattr(EventLog, "append", original_append)
                raise KeyboardInterrupt

        monkeypatch.setattr(EventLog, "append", append_and_interrupt)

    return set_trigger
