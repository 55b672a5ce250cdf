import os
import stat
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from eco_dist.utils.files import atomic_write, read_json, write_json, write_text

WRITER = """
import sys
from pathlib import Path
from eco_dist.utils.files import atomic_write

with atomic_write(Path(sys.argv[1])) as temporary_path:
    temporary_path.write_text("child")
    print("writing", flush=True)
    sys.stdin.read()
"""


def start_writer(path):
    """Start a process that stays inside `atomic_write` until its standard input is closed."""
    process = subprocess.Popen([sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"writing\n"
    return process


def test_failed_write_keeps_the_old_file_and_leaves_no_temporary_files(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), atomic_write(tmp_path / "file") as temporary_path:
        temporary_path.write_text("partial")
        raise OSError("full")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_two_processes_that_write_one_file_both_finish(tmp_path):
    with start_writer(path := tmp_path / "file") as process:
        write_text(path, "parent")
        assert path.read_text() == "parent"
    assert process.returncode == 0
    assert path.read_text() == "child"
    assert list(tmp_path.iterdir()) == [path]


def test_next_write_removes_temporary_files_of_killed_processes(tmp_path):
    with start_writer(tmp_path / "first") as first, start_writer(tmp_path / "second") as second:
        first.kill()
        second.kill()
    assert len(list(tmp_path.iterdir())) == 2
    write_text(path := tmp_path / "third", "text")
    assert list(tmp_path.iterdir()) == [path]


def test_temporary_directory_of_another_host_is_removed_only_when_old(tmp_path):
    two_days_ago = time.time() - 2 * 24 * 60 * 60
    for name, file_name in {"recent": ".lock-other-host", "old": ".lock-other-host", "notes": "chapter.txt"}.items():
        (directory := tmp_path / f".draft-{name}").mkdir()
        (directory / file_name).touch()
        if name != "recent":
            os.utime(directory, (two_days_ago, two_days_ago))
    write_text(tmp_path / "file", "text")
    assert {path.name for path in tmp_path.iterdir()} == {"file", ".draft-recent", ".draft-notes"}


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077])
def test_files_and_directories_get_the_mode_of_the_umask(tmp_path, request, umask):
    previous_umask = os.umask(umask)
    request.addfinalizer(lambda: os.umask(previous_umask))
    with atomic_write(tmp_path / "export") as temporary_path:
        (temporary_path / "nested").mkdir(mode=0o700, parents=True)
        save_file({"weight": np.zeros(1)}, temporary_path / "nested" / "model.safetensors")
        (temporary_path / "nested" / "model.safetensors").chmod(0o600)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in sorted(tmp_path.rglob("*"))]
    assert modes == [0o777 & ~umask, 0o777 & ~umask, 0o666 & ~umask]


def test_numpy_values_are_written_as_json(tmp_path):
    write_json(tmp_path / "metrics.json", {"count": np.int64(3), "shares": np.array([0.5], np.float32)})
    assert read_json(tmp_path / "metrics.json") == {"count": 3, "shares": [0.5]}
