"""The gallery file: transactions, concurrent handles, erasure, corruption and migration."""

import itertools
import multiprocessing
import os
import shutil
import signal
import sqlite3
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch
from children import Child, needs_fork
from scipy.spatial.distance import cdist

import vgosl
from vgosl import Gallery
from vgosl.errors import CorruptFileError, FormatVersionError
from vgosl.inference import gallery_file


def create_model(seed=0):
    torch.manual_seed(seed)
    return vgosl.create_model(
        "baseline", identities=4, backbone="test_vit", pretrained=False, precision="float32"
    )


def make_vectors(ids):
    "Return a distinct vector for each of the integer `ids`."
    return np.sin(np.outer(np.add(ids, 1), np.arange(1, 65) ** 0.5)).astype(np.float32)


def add_rows(gallery, ids):
    return gallery.add(make_vectors(ids), [f"person {x}" for x in ids], ids=ids)


def assert_rows(gallery, ids):
    table = gallery.table
    assert sorted(table.id) == sorted(ids)
    assert table.label.tolist() == [f"person {x}" for x in table.id]
    assert np.array_equal(gallery.vectors, make_vectors(table.id.tolist()))


@pytest.fixture(scope="module")
def model():
    return create_model().eval()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "people ?#%é.gallery"


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_operations_agree_with_dictionary(model, path, seed, monkeypatch):
    "Three handles and their file are compared with dictionaries from id to (label, camera)."
    monkeypatch.setattr(gallery_file, "SEGMENT_ROWS", 4)
    rng, new_ids, saved = np.random.default_rng(seed), itertools.count(), {}
    handles = [Gallery.open(model, path, create=True) for _ in range(3)]
    states, baselines = [{}, {}, {}], [{}, {}, {}]
    for _ in range(150):
        index = rng.integers(3)
        gallery, state, baseline = handles[index], states[index], baselines[index]
        label, camera = ["ann", "bob", 7, None][rng.integers(4)], int(rng.integers(4))
        match rng.choice(["add", "add", "add", "remove ids", "remove where", "save", "save", "open"]):
            case "add":
                ids = list(itertools.islice(new_ids, rng.integers(1, 10)))
                gallery.add(make_vectors(ids), label, ids=ids, metadata={"camera": camera})
                state |= dict.fromkeys(ids, (label, camera))
            case "remove ids":
                ids = [x for x in state if rng.random() < 0.15]
                gallery.remove(ids=ids)
                state = {x: row for x, row in state.items() if x not in ids}
            case "remove where":
                gallery.remove(where=lambda table, x=camera: (table.camera == x) & (table.label == "ann"))
                state = {x: row for x, row in state.items() if row != ("ann", camera)}
            case "save":
                gallery.save(path)
                saved = {x: row for x, row in saved.items() if x in state or x not in baseline}
                saved |= {x: row for x, row in state.items() if x not in baseline}
                state, baseline = dict(saved), dict(saved)
            case "open":
                gallery, state, baseline = Gallery.open(model, path, create=True), dict(saved), dict(saved)
        handles[index], states[index], baselines[index] = gallery, state, baseline

        assert [(x.id, (x.label, x.camera)) for x in gallery.table.itertuples()] == list(state.items())
        assert np.array_equal(gallery.vectors, make_vectors(list(state)))
        query, allowed = rng.normal(size=(1, 64)), [x for x, row in state.items() if row[1] != camera]
        expected = [allowed[row] for row in cdist(query, make_vectors(allowed))[0].argsort()[:3]]
        assert gallery.search(query, 3, where=lambda table, x=camera: table.camera != x).id.tolist() == expected

    content = path.read_bytes()
    assert {x for x in range(next(new_ids)) if make_vectors([x])[0, :8].tobytes() in content} == saved.keys()


def test_save_writes_only_changed_segments(model, path, monkeypatch):
    gallery, sizes, write_segment = add_rows(Gallery(model), range(2000)), [], gallery_file.write_segment
    gallery.save(path)

    def record_size(database, segment):
        sizes.append(len(segment.vectors))
        write_segment(database, segment)

    monkeypatch.setattr(gallery_file, "write_segment", record_size)
    gallery.save(path)
    add_rows(gallery, range(2000, 2100)).save(path)
    gallery.remove(ids=3).save(path)
    add_rows(gallery, [2100]).save(path)
    assert sizes == [100, 511, 101]
    assert_rows(Gallery.open(model, path), set(range(2101)) - {3})


@pytest.mark.parametrize("row_count", [3, 1200])
def test_removed_row_is_erased_from_file(model, path, row_count):
    gallery = add_rows(Gallery(model), range(row_count))
    gallery.save(path)
    stale_handle = Gallery.open(model, path)
    fragments = [x.tobytes() for x in np.split(make_vectors([1])[0], 8)] + [b'"person 1"']
    assert sum(x in path.read_bytes() for x in fragments) >= 8  # a page boundary may split one
    gallery.remove(labels="person 1").save(path)
    assert not any(x in path.read_bytes() for x in fragments)
    add_rows(stale_handle.remove(ids=2), [5000]).save(path)
    assert not any(x in path.read_bytes() for x in fragments) and list(path.parent.iterdir()) == [path]


# Concurrency


@pytest.mark.slow
@pytest.mark.usefixtures("frequent_thread_switches")
def test_threads_that_add_keep_every_row_with_its_label(model):
    gallery = Gallery(model)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda start: add_rows(gallery, range(start, start + 20)), range(0, 20_000, 20)))
    assert_rows(gallery, range(20_000))


@pytest.mark.slow
@pytest.mark.usefixtures("frequent_thread_switches")
def test_search_sees_consistent_rows_during_add_remove_and_save(model, path):
    gallery, queries = add_rows(Gallery(model), range(2000)), range(1990, 2000)

    def modify_gallery():
        for row in range(100):
            add_rows(gallery.remove(ids=row), [2000 + row])
            if row % 20 == 0:
                gallery.save(path)

    with ThreadPoolExecutor(1) as executor:
        future, expected = executor.submit(modify_gallery), [f"person {x}" for x in queries]
        while not future.done():
            assert gallery.search(make_vectors(queries), k=1).label.tolist() == expected
            assert gallery.identify(make_vectors(queries), threshold=0) == expected
        future.result()


def add_and_save_rows(path, ids, model_path=None):
    gallery = Gallery.open(vgosl.load_model(model_path) if model_path else create_model(), path, create=True)
    for row_id in ids:
        add_rows(gallery, [row_id]).save(path)


def test_handles_in_threads_lose_no_row(model, path, tmp_path):
    vgosl.save_model(model, tmp_path / "model")
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(lambda x: add_and_save_rows(path, range(x, 30, 3), tmp_path / "model"), range(3)))
    assert_rows(Gallery.open(model, path), range(30))


@needs_fork
@pytest.mark.slow
def test_handles_in_processes_lose_no_row(model, path, tmp_path):
    for child in [Child(tmp_path, add_and_save_rows, path, range(x, 90, 3)) for x in range(3)]:
        child.wait_for_exit()
    assert_rows(Gallery.open(model, path), range(90))


def test_conflicting_id_fails_save_and_can_be_resolved(model, path):
    first, second = (Gallery.open(model, path, create=True) for _ in range(2))
    add_rows(first, [1, 2]).save(path)
    add_rows(second, [2]).add(make_vectors([3]), "person 3", ids=1)
    with pytest.raises(ValueError, match="different row with id 1"):
        second.save(path)
    assert_rows(Gallery.open(model, path), [1, 2])
    add_rows(second.remove(ids=1), [3]).save(path)
    assert_rows(Gallery.open(model, path), [1, 2, 3])


def test_lock_timeout_raises_and_keeps_changes(model, path, monkeypatch):
    monkeypatch.setattr(gallery_file, "LOCK_TIMEOUT", 0.01)
    (gallery := add_rows(Gallery(model), [1])).save(path)
    with gallery_file.open_transaction(path, write=True), pytest.raises(TimeoutError, match="locked"):
        add_rows(gallery, [2]).save(path)
    gallery.save(path)
    assert_rows(Gallery.open(model, path), [1, 2])


# Failures


def save_forever(path, connection):
    "Slide a window of 3,000 ids forward by 1,000 in each save, and report its start before and after."
    gallery = Gallery.open(create_model(), path)
    for start in itertools.count(min(gallery.table.id), 1000):
        add_rows(gallery.remove(ids=range(start, start + 1000)), range(start + 3000, start + 4000))
        connection.send(start)
        gallery.save(path)
        connection.send(start + 1000)


@needs_fork
@pytest.mark.slow
def test_killed_save_leaves_old_or_new_revision_and_no_temporary_file(model, path, tmp_path):
    add_rows(Gallery(model), range(3000)).save(path)
    journal, interrupted_count = path.with_name(f"{path.name}-journal"), 0
    for delay in [0, 0.0005, 0.001, 0.002, 0.004, 0.008, 0.016, 0.05]:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = Child(tmp_path, save_forever, path, sender)
        assert receiver.poll(300), child.wait_for_exit()
        deadline = time.monotonic() + 60
        while not journal.exists():
            assert time.monotonic() < deadline
        time.sleep(delay)
        child.process.kill()
        child.wait_for_exit(-signal.SIGKILL)
        interrupted_count += journal.exists()
        while receiver.poll():
            committed = receiver.recv()

        gallery = Gallery.open(model, path)
        start = min(gallery.table.id)
        assert start in (committed, committed + 1000)
        assert_rows(gallery, range(start, start + 3000))
        gallery.save(path)
        assert list(tmp_path.iterdir()) == [path]
    assert interrupted_count


def test_failed_save_changes_nothing_and_can_be_retried(model, path, monkeypatch):
    (gallery := add_rows(Gallery(model), [1, 2])).save(path)
    add_rows(Gallery.open(model, path), [3]).save(path)
    add_rows(gallery.remove(ids=1), range(4, 500))
    write_segment = gallery_file.write_segment

    def fill_disk(database, segment):
        database.execute("PRAGMA max_page_count = 1")  # SQLite raises it to the current size
        write_segment(database, segment)

    with monkeypatch.context() as patch:
        patch.setattr(gallery_file, "write_segment", fill_disk)
        with pytest.raises(OSError, match="disk is full"):
            gallery.save(path)
    assert_rows(Gallery.open(model, path), [1, 2, 3])
    gallery.save(path)
    assert_rows(Gallery.open(model, path), range(2, 500))


def test_corrupt_file_is_rejected(model, path):
    add_rows(Gallery(model), range(600)).save(path)
    content = path.read_bytes()
    offsets = [
        0,
        content.index(make_vectors([7])[0, :4].tobytes()),
        content.index(b"person 8"),
        content.index(b'{"model'),
    ]
    flipped = [content[:x] + bytes([content[x] ^ 1]) + content[x + 1 :] for x in offsets]
    for damaged in [content[: len(content) // 2], content[:100], *flipped]:
        path.write_bytes(damaged)
        with pytest.raises(CorruptFileError):
            Gallery.open(model, path)


@pytest.mark.parametrize(
    ("statement", "error_type"),
    [("PRAGMA user_version = 3", FormatVersionError), ("DELETE FROM segments", CorruptFileError)],
)
def test_newer_format_and_lost_segment_are_rejected(model, path, statement, error_type):
    add_rows(Gallery(model), [1]).save(path)
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(statement)
    with pytest.raises(error_type):
        Gallery.open(model, path)


# Target files


def test_only_the_same_model_opens_file(model, path, tmp_path):
    with pytest.raises(FileNotFoundError, match="no gallery file"):
        Gallery.open(model, path)
    add_rows(Gallery(model), [1]).save(path)
    vgosl.save_model(model, tmp_path / "weights")
    assert_rows(Gallery.open(vgosl.load_model(tmp_path / "weights"), path), [1])
    with pytest.raises(ValueError, match="Another model made"):
        Gallery.open(create_model(seed=1), path)


def test_other_kinds_of_file_are_neither_opened_nor_replaced(model, path, tmp_path):
    gallery, weights, text, other = (
        add_rows(Gallery(model), [1]),
        *(tmp_path / x for x in ("model.safetensors", "text", "other")),
    )
    for _ in range(2):
        vgosl.save_model(model, weights)
        gallery.save(path)
    text.write_text("notes")
    with closing(sqlite3.connect(other, isolation_level=None)) as database:
        database.execute("CREATE TABLE notes (text)")
    expected = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for file in (weights, text, other):
        with pytest.raises(FileExistsError, match="not replaced"):
            gallery.save(file)
        with pytest.raises(CorruptFileError, match="is not a"):
            Gallery.open(model, file)
    for file in (path, text):
        with pytest.raises(FileExistsError, match="not replaced"):
            vgosl.save_model(model, file)
    with pytest.raises(IsADirectoryError):
        gallery.save(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == expected


def test_new_gallery_replaces_file_and_old_handle_does_not_overwrite_it(model, path, capfd):
    (old := add_rows(Gallery(model), [1, 2])).save(path)
    add_rows(Gallery(model), [3]).save(path)
    assert "which has 2 rows" in capfd.readouterr().err and b"person 1" not in path.read_bytes()
    with pytest.raises(FileExistsError, match="replaced by another gallery"):
        old.save(path)
    assert_rows(old, [1, 2])
    assert_rows(Gallery.open(model, path), [3])


def test_backup_does_not_detach_handle_from_its_file(model, path, tmp_path):
    (gallery := add_rows(Gallery(model), [1])).save(path)
    backup = shutil.copy(path, tmp_path / "backup")
    add_rows(Gallery.open(model, path), [2]).save(path)
    add_rows(gallery, [3]).save(backup)
    gallery.save(path)
    assert_rows(Gallery.open(model, backup), [1, 3])
    assert_rows(Gallery.open(model, path), [1, 2, 3])


def test_backup_before_first_save_does_not_detach_handle(model, path, tmp_path):
    gallery = add_rows(Gallery.open(model, path, create=True), [1])
    gallery.save(tmp_path / "backup")
    add_rows(Gallery.open(model, path, create=True), [2]).save(path)
    gallery.save(path)
    assert_rows(Gallery.open(model, tmp_path / "backup"), [1])
    assert_rows(Gallery.open(model, path), [1, 2])


def test_handle_follows_moved_file_and_rewrites_deleted_file(model, path, tmp_path):
    (gallery := add_rows(Gallery(model), [1])).save(path)
    moved = path.rename(tmp_path / "moved")
    add_rows(Gallery.open(model, moved), [2]).save(moved)
    add_rows(gallery, [3]).save(moved)
    moved.unlink()
    gallery.save(moved)
    assert_rows(Gallery.open(model, moved), [1, 2, 3])


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes and symbolic links")
@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077])
def test_save_follows_symlink_and_umask_and_keeps_mode(model, path, tmp_path, umask):
    (link := tmp_path / "link").symlink_to(path)
    previous_umask = os.umask(umask)
    try:
        (gallery := add_rows(Gallery(model), [1])).save(link)
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o666 & ~umask
    path.chmod(0o640)
    add_rows(gallery, [2]).save(link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640
    assert_rows(Gallery.open(model, path), [1, 2])


# Format 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["vgosl", "dpm"])
def test_first_save_migrates_format_1_for_all_handles(release_artifacts, method, monkeypatch):
    monkeypatch.setattr(gallery_file, "SEGMENT_ROWS", 4)
    directory, expected = release_artifacts.directory, release_artifacts.expected["galleries"][method]
    model, path = vgosl.load_model(directory / f"{method}.safetensors"), directory / f"{method}.gallery"
    vectors, content = release_artifacts.vectors[f"{method}_gallery"], path.read_bytes()
    handles = [Gallery.open(model, path) for _ in range(3)]
    ids = handles[0].table.id.tolist()
    assert path.read_bytes() == content
    path.chmod(0o640)
    names = set(directory.iterdir())
    (directory / f".partial-0a1b2c3d-{path.name}").write_bytes(content)  # from a killed save of release 0.1

    handles[0].add(vectors[0], "first")
    handles[1].add(vectors[1], "second")
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(lambda handle: handle.save(path), handles[:2]))
    assert path.read_bytes().startswith(b"SQLite format 3") and stat.S_IMODE(path.stat().st_mode) == 0o640
    assert set(directory.iterdir()) == names

    gallery = Gallery.open(model, path)
    table = gallery.table
    assert table.id[:15].tolist() == ids and np.array_equal(gallery.vectors[:15], vectors)
    assert table.label[:15].tolist() == expected["labels"] and set(table.label[15:]) == {"first", "second"}
    assert [os.path.relpath(x, directory) for x in table.path[:12]] == expected["paths"][:12]
    assert gallery.update() == (0, 0, 0, 0, 0)

    handles[2].remove(labels="007").save(path)
    assert len(Gallery.open(model, path)) == 16 and vectors[14, :8].tobytes() not in path.read_bytes()


def kill_during_migration(model_path, path):
    gallery_file.write_segment = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
    Gallery.open(vgosl.load_model(model_path), path).save(path)


@needs_fork
@pytest.mark.slow
def test_killed_migration_keeps_format_1_file_and_next_save_cleans_up(release_artifacts, tmp_path):
    directory = release_artifacts.directory
    model_path, path = directory / "vgosl.safetensors", directory / "vgosl.gallery"
    content, names = path.read_bytes(), set(directory.iterdir())
    Child(tmp_path, kill_during_migration, model_path, path).wait_for_exit(-signal.SIGKILL)
    assert path.read_bytes() == content and set(directory.iterdir()) > names

    Gallery.open(model := vgosl.load_model(model_path), path).save(path)
    assert set(directory.iterdir()) == names
    assert np.array_equal(Gallery.open(model, path).vectors, release_artifacts.vectors["vgosl_gallery"])


@pytest.mark.slow
def test_format_1_calibration_gives_no_match_for_pooled_vectors(release_artifacts):
    model = vgosl.load_model(release_artifacts.directory / "vgosl.safetensors")
    gallery = Gallery.open(model, release_artifacts.directory / "vgosl.gallery")
    assert gallery.identify(release_artifacts.query_paths[:3]) == ["Zoë", 7, "007"]
    with pytest.raises(ValueError, match=r"no threshold for pooled vectors\. Pass threshold="):
        gallery.identify(model.embed(release_artifacts.query_paths, pool=True))
