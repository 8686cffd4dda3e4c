"""A lease outlasts clock skew, passes on from a dead holder, and blocks the writes of a suspended one."""

import os
import signal
import subprocess
import sys

import pytest
from filelock import SoftFileLease, Timeout

from vgosl.experiments import locks
from vgosl.experiments.locks import LEASE, find_locked_directories, lock_directory
from vgosl.files import replace_file, write_text

HOLDER = """
import pathlib, socket, sys
if sys.argv[2]: socket.gethostname = lambda: sys.argv[2]
from vgosl.experiments import locks
from vgosl.files import write_text
locks.HEARTBEAT_SECONDS, locks.EXPIRY_SECONDS = 0.1, 1.0
with locks.lock_directory(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
    write_text(pathlib.Path(sys.argv[1], 'history.csv'), 'stale')
"""


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.3)
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 1.0)


def start_holder(directory, hostname):
    "Return a process that holds the lease until its standard input closes, and then writes a file."
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", HOLDER, directory, hostname], text=True, **pipes)
    assert process.stdout.readline(), process.stderr.read()
    return process


@pytest.mark.slow
def test_lease_with_old_timestamp_is_held_while_heartbeat_continues(tmp_path):
    with start_holder(tmp_path, "other-host"):
        os.utime(tmp_path / LEASE, (0, 0))
        with pytest.raises(Timeout):
            SoftFileLease(tmp_path / LEASE, lease_duration=1.0).acquire(timeout=1.5)
        assert find_locked_directories([tmp_path, tmp_path / "absent"]) == {tmp_path}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGSTOP")
def test_suspended_holder_cannot_write_after_takeover(tmp_path):
    with start_holder(tmp_path, "other-host") as process:
        process.send_signal(signal.SIGSTOP)
        with lock_directory(tmp_path):
            process.send_signal(signal.SIGCONT)
            assert "lost its lease" in process.communicate()[1]
            assert find_locked_directories([tmp_path]) and list(tmp_path.iterdir()) == [tmp_path / LEASE]


@pytest.mark.slow
@pytest.mark.parametrize(("hostname", "truncated"), [("", False), ("other-host", False), ("other-host", True)])
def test_lease_of_killed_holder_is_taken_over_despite_future_timestamp(tmp_path, hostname, truncated):
    with start_holder(tmp_path, hostname) as process:
        process.kill()
    if truncated:
        (tmp_path / LEASE).write_bytes(b"")
    os.utime(tmp_path / LEASE, (2**32, 2**32))
    assert not find_locked_directories([tmp_path])
    with lock_directory(tmp_path):
        assert f"pid={os.getpid()}\n" in (tmp_path / LEASE).read_text()
    assert not list(tmp_path.iterdir())


def test_lost_lease_blocks_renames_only_into_its_directory(tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "link").symlink_to("store")
    with lock_directory(directory := tmp_path / "link/run"):
        write_text(directory / "checkpoint", "valid")
        (directory / LEASE).unlink()
        with pytest.raises(RuntimeError, match="lost its lease"):
            write_text(directory / "scores/demo.json", "stale")
        with pytest.raises(RuntimeError, match="lost its lease"):
            replace_file(directory / "checkpoint", directory / "previous")
        write_text(tmp_path / "report", "unrelated")
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"checkpoint", "report"}
