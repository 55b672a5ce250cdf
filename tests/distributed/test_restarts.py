"""The restart loop that training and prediction share."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eco_dist.distributed.restarts import run_with_restarts
from eco_dist.errors import RunError, Stopped, WorkerFailed


@given(st.integers(0, 4), st.integers(0, 4))
def test_attempt_is_repeated_up_to_max_restarts_with_cleanup_after_each_failure(failure_count, max_restarts):
    calls = []

    def attempt():
        calls.append("attempt")
        if calls.count("attempt") <= failure_count:
            raise WorkerFailed("actor died")
        return "result"

    def clean_up():
        calls.append("clean up")

    if failure_count <= max_restarts:
        assert run_with_restarts(attempt, max_restarts, clean_up) == "result"
        assert calls == ["attempt", "clean up"] * failure_count + ["attempt"]
    else:
        with pytest.raises(RunError, match=f"actor died\nGave up after {max_restarts} restarts"):
            run_with_restarts(attempt, max_restarts, clean_up)
        assert calls == ["attempt", "clean up"] * (max_restarts + 1)


def test_error_from_on_failure_takes_precedence_over_the_restart_limit():
    def fail():
        raise WorkerFailed("actor died")

    def raise_stopped():
        raise Stopped("stopped on request")

    with pytest.raises(Stopped):
        run_with_restarts(fail, 0, raise_stopped)
