import signal
import time

import eco_dist
from eco_dist.utils import progress
from eco_dist.utils.signals import request_stop_on_sigterm


def test_sigterm_is_acknowledged_immediately(tmp_path, capfd):
    with request_stop_on_sigterm(tmp_path / "stop"):
        signal.raise_signal(signal.SIGTERM)
        assert "Received SIGTERM" in capfd.readouterr().err
    assert (tmp_path / "stop").exists()


def test_progress_is_logged_while_a_shard_is_unfinished(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_LINE_SECONDS", 0.01)
    log, deadline = "", time.monotonic() + 10
    with progress.track_progress("round-1 pairs", 280):
        progress.report_decoded_prompts(3)
        progress.report_decoded_prompts(4)
        while "7 more prompts decoded" not in log:
            assert time.monotonic() < deadline, log
            time.sleep(0.01)
            log += capsys.readouterr().err
    assert "round-1 pairs: 0/280" in log


def test_worker_logs_decoded_prompts_only_within_the_block(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_LINE_SECONDS", 0)
    with progress.log_decoded_prompts():
        progress.report_decoded_prompts(3)
    progress.report_decoded_prompts(4)
    assert capsys.readouterr().err == "3 prompts of the current shard decoded\n"


def test_embedded_engine_reports_each_prompt_once(finished_run_directory, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_LINE_SECONDS", 0)
    with eco_dist.load(finished_run_directory) as model, progress.log_decoded_prompts():
        model.predict(["tea", "the tea was good", "the tea was good and the cake was bad and the bed was good"])
    assert capsys.readouterr().err.splitlines()[-1] == "3 prompts of the current shard decoded"
