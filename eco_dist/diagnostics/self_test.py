"""The self-test: the whole pipeline on a tiny random model, in each layout that this node supports."""

import importlib.util
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from eco_dist.config import Job
from eco_dist.diagnostics.processes import CheckError, ChildCall, run_in_child_processes
from eco_dist.diagnostics.results import CheckResult
from eco_dist.diagnostics.scenarios import SCENARIOS, Node, Scenario
from eco_dist.planning.hardware import Hardware

TIMEOUT_SECONDS = 600  # for each layout; above the job's cluster.timeout_minutes, whose message is more precise
# Relative. The gradient also depends on the dropout masks, but a wrong reduction changes it by the number of ranks.
FIRST_STEP_TOLERANCES = {"loss": 0.02, "grad_norm": 0.25}
_TRIAL_MODULE = "eco_dist.diagnostics.trial_runs"


def describe_node(job: Job, hardware: Hardware, all_reduce_works: bool) -> Node:
    """Return what the self-test may use, given the user's `job` and the detected `hardware`."""
    return Node(
        gpu_count=sum(hardware.gpus_by_node),
        has_ray=importlib.util.find_spec("ray") is not None,
        has_vllm=hardware.has_vllm,
        has_bfloat16=hardware.native_bfloat16,
        all_reduce_works=all_reduce_works,
        requests_vllm=job.generate.engine == "vllm",
    )


def run_self_test(
    node: Node, overrides: Sequence[str], scenarios: Sequence[Scenario] = SCENARIOS
) -> Iterator[CheckResult]:
    """Yield a result for each of `scenarios` as it finishes. `overrides` are the user's KEY=VALUE strings."""
    if node.rank_count == 1 and node.gpu_count != 1:
        reason = "the all-reduce failed" if node.has_ray else "Ray is not installed"
        yield CheckResult("skipped", "several ranks", f"{reason}, so each layout runs on one rank")
    with tempfile.TemporaryDirectory(prefix="eco-self-test-", ignore_cleanup_errors=True) as directory:

        def run_trial(scenario: Scenario, node: Node, function: str, *arguments: Any) -> tuple[CheckResult, Any]:
            if reason := scenario.find_skip_reason(node):
                return CheckResult("skipped", scenario.name, reason), None
            trial_overrides = [*overrides, *scenario.build_overrides(node), f"output={Path(directory, scenario.name)}"]
            call = ChildCall(f"{_TRIAL_MODULE}:{function}", [f"{directory}/model", trial_overrides, *arguments])
            start_time = time.monotonic()
            try:
                (measurements,) = run_in_child_processes([call], TIMEOUT_SECONDS)
            except CheckError as error:
                return CheckResult("FAILED", scenario.name, _summarize_cause(str(error)), error.log), None
            detail = f"{measurements['summary']}, {time.monotonic() - start_time:.0f} s"
            return CheckResult("ok", scenario.name, detail), measurements

        reference = None
        for scenario in scenarios:
            result, measurements = run_trial(scenario, node, "run_pipeline", scenario.uses_sleep_mode)
            if measurements:
                reference = reference or measurements | {"name": scenario.name}
                if mismatch := find_first_step_mismatch(measurements, reference):
                    result = CheckResult("FAILED", scenario.name, mismatch)
            yield result
        if node.gpu_count:
            yield run_trial(Scenario("weight offload"), replace(node, has_ray=False), "run_weight_offload")[0]
        else:
            yield CheckResult("skipped", "weight offload", "there is no GPU")


def find_first_step_mismatch(measurements: dict[str, Any], reference: dict[str, Any]) -> str | None:
    """Return how the first step's `measurements` differ from the `reference` layout's, or None if they agree."""
    for key, tolerance in FIRST_STEP_TOLERANCES.items():
        if not math.isclose(measurements[key], reference[key], rel_tol=tolerance):
            actual, expected = measurements[key], reference[key]
            return f"the first step's {key} is {actual:.4g}, but {expected:.4g} with {reference['name']}"
    return None


def _summarize_cause(cause: str) -> str:
    """Return the last line of a worker's traceback, which the log holds in full, or any other `cause` unchanged."""
    lines = [line for line in cause.splitlines() if line.strip() and not line.startswith("Gave up after")]
    return lines[-1] if lines and cause.startswith("a worker failed") else cause
