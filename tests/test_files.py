"""Atomic writes: symbolic links, file modes, and the temporary files of killed and concurrent writers."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from vgosl.files import atomic_write, guard_renames, write_text
from vgosl.serialization import read_tensors, write_tensors

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX modes and symbolic links")

WRITER = """
import pathlib, socket, sys
if sys.argv[2]: socket.gethostname = lambda: sys.argv[2]
from vgosl.files import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])) as temporary:
    temporary.write_text("child")
    temporary.with_name(".tmpAbC123").write_text("a library's own temporary file")
    print(flush=True)
    sys.stdin.read()
"""


def write_weights(path, text):
    write_tensors(path, "weights", {"x": torch.ones(2)}, {"text": text})


each_writer = pytest.mark.parametrize("write", [write_text, write_weights])


def start_writer(path, hostname=""):
    "Return a process that stays inside `atomic_write(path)` until its standard input closes."
    command = [sys.executable, "-c", WRITER, path, hostname]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


@each_writer
@pytest.mark.parametrize("target_exists", [True, False])
def test_atomic_write_follows_symlink(tmp_path, write, target_exists):
    (target := tmp_path / "volume/target").parent.mkdir()
    if target_exists:
        write(target, "old")
    (link := tmp_path / "link").symlink_to("volume/target")
    write(link, "new")
    assert link.is_symlink() and b"new" in target.read_bytes()
    assert set(tmp_path.rglob("*")) == {link, target, target.parent}


@each_writer
@pytest.mark.parametrize(("umask", "expected"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_atomic_write_applies_umask_to_new_file(tmp_path, write, umask, expected):
    previous = os.umask(umask)
    try:
        write(path := tmp_path / "file", "new")
    finally:
        os.umask(previous)
    assert stat.S_IMODE(path.stat().st_mode) == expected


@each_writer
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o440])
def test_atomic_write_preserves_mode_of_existing_file(tmp_path, write, mode):
    write(path := tmp_path / "file", "old")
    path.chmod(mode)
    write(path, "new")
    assert stat.S_IMODE(path.stat().st_mode) == mode and b"new" in path.read_bytes()


@pytest.mark.parametrize("create", [os.mkdir, os.mkfifo])
def test_atomic_write_rejects_target_that_is_not_regular_file(tmp_path, create):
    create(path := tmp_path / "target")
    with pytest.raises(OSError, match="target, which is not a regular file"):
        write_text(path, "new")
    assert not path.is_file()


def test_atomic_write_accepts_longest_file_name(tmp_path):
    write_text(path := tmp_path / ("x" * 255), "new")
    assert path.read_text() == "new"


@pytest.mark.slow
@each_writer
def test_atomic_write_removes_files_of_killed_writer(tmp_path, write):
    with start_writer(path := tmp_path / "file") as process:
        process.kill()
    assert list(tmp_path.rglob(".tmp*"))
    write(path, "new")
    assert list(tmp_path.iterdir()) == [path]


def test_atomic_write_removes_temporary_file_without_lock(tmp_path):
    (tmp_path / ".partial-0123abcd-file").write_text("truncated")
    write_text(path := tmp_path / "file", "new")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
@pytest.mark.parametrize("hostname", ["", "other-host"])
def test_atomic_write_keeps_files_of_concurrent_process(tmp_path, hostname):
    with start_writer(path := tmp_path / "file", hostname) as process:
        write_text(path, "parent")
        assert path.read_text() == "parent"
    assert process.returncode == 0 and path.read_text() == "child"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_atomic_write_removes_files_from_other_host_after_one_day(tmp_path):
    with start_writer(path := tmp_path / "file", "other-host") as process:
        process.kill()
    write_text(path, "new")
    (lock_file,) = tmp_path.glob(".partial-*.lock")
    os.utime(lock_file, (0, lock_file.stat().st_mtime - 25 * 3600))
    write_text(path, "new")
    assert list(tmp_path.iterdir()) == [path]


def test_atomic_write_supports_concurrent_threads(tmp_path):
    path, texts = tmp_path / "weights", [str(index) for index in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda text: write_weights(path, text), texts))
    assert read_tensors(path, "weights")[1]["text"] in texts
    assert list(tmp_path.iterdir()) == [path]


def test_guard_prevents_rename_only_inside_its_block(tmp_path):
    def reject_rename(target):
        raise PermissionError(target.name)

    write_text(path := tmp_path / "file", "old")
    with pytest.raises(PermissionError, match="file"), guard_renames(reject_rename), atomic_write(path):
        pass
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
    write_text(path, "new")
    assert path.read_text() == "new"
