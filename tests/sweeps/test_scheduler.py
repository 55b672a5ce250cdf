"""Resource allocation and scheduling of a sweep's runs."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eco_dist.errors import UserError
from eco_dist.planning.hardware import GB, Hardware
from eco_dist.preprocessing.job_loader import load_job
from eco_dist.preprocessing.prepared_job import read_planning_inputs
from eco_dist.sweeps.cache_keys import compute_cache_keys
from eco_dist.sweeps.resources import ResourcePool, fit_run_to_hardware
from eco_dist.sweeps.scheduler import ResourceRequest, schedule_requests
from eco_dist.sweeps.validation import ValidatedRun
from tests.support.model_shapes import save_model_config


def test_run_gets_the_fewest_gpus_that_fit_and_its_plan_enters_the_cache_keys(tmp_path):
    node = Hardware(gpus_by_node=(8,), gpu_memory=48 * GB, host_memory=512 * GB, cpus_by_node=(16,))

    def build_run(model_size):
        job = load_job("quickstart", [f"model.name={save_model_config(model_size, tmp_path / model_size)}"])
        return ValidatedRun(job, *read_planning_inputs(job), {})

    small_run, large_run = build_run("8b"), build_run("70b")
    job, plan = fit_run_to_hardware(small_run, node)
    assert (job.cluster.gpus, job.cluster.host_memory_gb, plan.gpu_count, plan.thread_count) == (1, 64, 1, 2)

    required_count = fit_run_to_hardware(large_run, node)[0].cluster.gpus
    assert 3 < required_count <= 8
    smaller_node = replace(node, gpus_by_node=(required_count - 1,), host_memory=(required_count - 1) * 64 * GB)
    with pytest.raises(UserError, match=r"does not fit on .* \(in the run quickstart\)"):
        fit_run_to_hardware(large_run, smaller_node)

    _, two_gpu_plan = fit_run_to_hardware(replace(small_run, job=job.with_updates(cluster={"gpus": 2})), node)
    assert not compute_cache_keys(job, {}, plan).items() & compute_cache_keys(job, {}, two_gpu_plan).items()


def test_scheduled_runs_get_disjoint_gpus_and_cpus():
    resources = ResourcePool(Hardware(gpus_by_node=(4,)), ["2", "3", "6", "7"], list(range(8, 16)))
    requests = [ResourceRequest(name, slot_count) for name, slot_count in {"a": 1, "large": 2, "b": 1, "c": 1}.items()]
    assignments = {
        request.name: (resources.get_environment(slots)["CUDA_VISIBLE_DEVICES"], resources.get_cpu_affinity(slots))
        for request, slots in schedule_requests(requests, {}, resources.slot_count, set()).items()
    }
    assert assignments == {"large": ("2,3", [8, 9, 10, 11]), "a": ("6", [12, 13]), "b": ("7", [14, 15])}


@given(st.data(), st.integers(1, 6))
def test_schedule_is_work_conserving_and_produces_each_artifact_once(data, slot_count):
    request_fields = st.tuples(st.integers(1, slot_count), st.frozensets(st.sampled_from("abcd"), max_size=2))
    drawn_fields = data.draw(st.lists(request_fields, max_size=12))
    pending = [ResourceRequest(str(index), *fields) for index, fields in enumerate(drawn_fields)]
    running, completed_keys, producer_counts = {}, set(), Counter()
    while pending or running:
        for request, slots in schedule_requests(pending, running, slot_count, completed_keys).items():
            assert len(slots) == request.slot_count
            pending.remove(request)
            running[request] = slots
            producer_counts.update(request.cache_keys - completed_keys)
        occupied_slots = [slot for slots in running.values() for slot in slots]
        assert len(occupied_slots) == len(set(occupied_slots))
        assert set(occupied_slots) <= set(range(slot_count))
        free_slot_count = slot_count - len(occupied_slots)
        in_progress_keys = {key for request in running for key in request.cache_keys} - completed_keys
        assert all(request.slot_count > free_slot_count or request.cache_keys & in_progress_keys for request in pending)

        ended_request = data.draw(st.sampled_from(list(running)))
        del running[ended_request]
        if data.draw(st.booleans()):
            completed_keys |= ended_request.cache_keys
        else:  # the run failed, so another may produce its artifacts
            producer_counts.subtract(ended_request.cache_keys - completed_keys)
        assert max(producer_counts.values(), default=0) <= 1
