"""The decoded-image cache under edits, interruptions and concurrent use."""

import hashlib
import os
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from vgosl.data import cache
from vgosl.data.cache import get_generated_directory, hash_files, load_cached_images
from vgosl.data.images import decode_blocks, decode_images

OPTIONS = ((8, 4), "bilinear")


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_CACHE", str(tmp_path / "cache"))
    for n in range(150):
        Image.new("RGB", (4, 8), (n, 0, 0)).save(tmp_path / f"{n}.bmp")
    return [tmp_path / f"{n}.bmp" for n in range(150)]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no inode change time")
def test_load_cached_images_detects_edit_with_same_size_and_mtime(paths, monkeypatch):
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)  # so that the digests are cached
    before, stat = hash_files(paths), paths[7].stat()
    load_cached_images(paths, *OPTIONS)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "open", None, raising=False)  # no file is read
        assert hash_files(paths) == before
    while paths[7].stat().st_ctime_ns == stat.st_ctime_ns:
        Image.new("RGB", (4, 8), "white").save(paths[7])
        os.utime(paths[7], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert paths[7].stat().st_size == stat.st_size
    assert (load_cached_images(paths, *OPTIONS)[7] == 255).all()


def test_load_cached_images_discards_interrupted_build(paths, tmp_path, monkeypatch):
    def decode_then_interrupt(*arguments):
        yield next(decode_blocks(*arguments))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "decode_blocks", decode_then_interrupt)
        load_cached_images(paths, *OPTIONS)
    assert not list(tmp_path.rglob(".partial-*"))

    killed = tmp_path / f"cache/arrays-v{cache.FORMAT}/.partial-0-killed.npy"
    killed.touch()
    assert np.array_equal(load_cached_images(paths, *OPTIONS), decode_images(paths, *OPTIONS))
    assert not killed.exists()


@pytest.mark.parametrize("length", [0, 50, 1000])
def test_load_cached_images_rebuilds_truncated_array(paths, length):
    os.truncate(Path(load_cached_images(paths, *OPTIONS).filename), length)
    assert np.array_equal(load_cached_images(paths, *OPTIONS), decode_images(paths, *OPTIONS))


def test_load_cached_images_rejects_file_changed_during_build(paths, monkeypatch):
    def edit_then_decode(*arguments):
        Image.new("RGB", (4, 8), "white").save(paths[0])
        return decode_blocks(*arguments)

    monkeypatch.setattr(cache, "decode_blocks", edit_then_decode)
    with pytest.raises(ValueError, match="changed while"):
        load_cached_images(paths, *OPTIONS)


def test_load_cached_images_decodes_once_for_concurrent_callers(paths, monkeypatch):
    builds = []
    monkeypatch.setattr(cache, "decode_blocks", lambda *given: builds.append(1) or decode_blocks(*given))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: load_cached_images(paths, *OPTIONS), range(4)))
    assert len(builds) == 1
    assert all(np.array_equal(result, decode_images(paths, *OPTIONS)) for result in results)


def test_load_cached_images_bounds_memory(paths, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    tracemalloc.start()
    try:
        pixels = load_cached_images(paths * 14, (128, 64), "bilinear")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < pixels.nbytes / 3


@pytest.mark.parametrize("content", [b"", bytes(range(256)) * 4099], ids=["empty", "large"])
def test_hash_files_returns_prefix_of_sha256(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    assert hash_files([tmp_path / "file"]) == [hashlib.sha256(content).hexdigest()[:32]]


def test_unwritable_cache_is_optional_for_digests_and_named_for_arrays(paths, monkeypatch):
    expected, later = hash_files(paths), time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)  # so that the digests would be cached
    monkeypatch.setenv("VGOSL_CACHE", str(paths[0] / "cache"))  # below a file: unwritable for root too
    assert hash_files(paths) == expected
    with pytest.raises(OSError, match=r"`cache` in settings\.ini, or VGOSL_CACHE"):
        load_cached_images(paths, *OPTIONS)


def test_get_generated_directory_writes_once_and_recovers_from_interruption(tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_CACHE", str(tmp_path))
    calls = []

    def write_file(directory):
        calls.append(directory)
        (directory / "a.txt").write_text("complete")
        if len(calls) == 1:
            raise KeyboardInterrupt

    def get_file(key):
        return get_generated_directory("generated", key, ["a.txt"], write_file) / "a.txt"

    with pytest.raises(KeyboardInterrupt):
        get_file("x")
    with ThreadPoolExecutor(4) as pool:
        (file,) = set(pool.map(get_file, "xxxx"))
    assert len(calls) == 2
    file.unlink()
    assert get_file("x").read_text() == "complete"
    assert get_file("y") != file
