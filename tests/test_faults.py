"""An interrupted run resumes to the weights of an uninterrupted one, or stops with a clear error."""

import os
import random
import signal
import sys
import threading
import time
from itertools import count

import pytest
import torch
from children import Child, assert_same_run, needs_fork, train_tiny_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.optimizer import register_optimizer_step_pre_hook

from vgosl.experiments.store import open_run

pytestmark = [needs_fork, pytest.mark.slow]


@pytest.fixture(scope="module")
def reference_store(tmp_path_factory):
    Child(store := tmp_path_factory.mktemp("reference_store"), train_tiny_run).wait_for_exit()
    return store


def call_during_step(step, action):
    steps = count(1)

    def hook(optimizer, *_):
        is_probe = optimizer.param_groups[0]["params"][0].dtype == torch.float64
        if not is_probe and next(steps) == step:
            action()

    register_optimizer_step_pre_hook(hook)


def train_until_signal(number, step, tensorboard=False):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR2, lambda *_: sys.exit(7))  # like submitit's handler
    call_during_step(step, lambda: signal.raise_signal(number))
    train_tiny_run(tensorboard=tensorboard)


def train_until_write(name, renamed):
    "Send SIGKILL just before the atomic rename of the file `name`, or just after it if `renamed`."
    replace = os.replace

    def replace_and_kill(source, target):
        is_target = (
            name in str(target) and ".partial" in str(source) and os.environ["VGOSL_RUNS"] in str(target)
        )
        if renamed or not is_target:
            replace(source, target)
        if is_target:
            signal.raise_signal(signal.SIGKILL)

    os.replace = replace_and_kill
    train_tiny_run()


def test_run_resumes_after_kill_at_random_time(tmp_path, reference_store):
    seconds = open_run(*reference_store.iterdir()).seconds
    for percentage in random.Random(0).sample(range(400), 3):
        child = Child(store := tmp_path / str(percentage), train_tiny_run)
        time.sleep(seconds * percentage / 100)
        child.process.kill()
        child.process.join()
        Child(store, train_tiny_run).wait_for_exit()
        assert_same_run(store, reference_store)


def test_run_resumes_after_kill_at_each_write(tmp_path, reference_store):
    kill_points = [("run.json", False), ("history.csv", True), ("checkpoint.s", True), ("checkpoint.s", False)]
    for kill_point in [*kill_points, ("weights.s", False), ("weights.s", True), ("scores/", False)]:
        Child(tmp_path, train_until_write, *kill_point).wait_for_exit(-signal.SIGKILL)
    assert "Training" not in Child(tmp_path, train_tiny_run).wait_for_exit()
    assert_same_run(tmp_path, reference_store)


def test_signal_stops_training_at_end_of_step(tmp_path, reference_store):
    assert "at step 2." in Child(tmp_path, train_until_signal, signal.SIGTERM, 2).wait_for_exit(143)
    interrupted = Child(tmp_path, train_until_signal, signal.SIGINT, 2).wait_for_exit(
        1
    )  # at an evaluation step
    assert "Resuming at step 2 " in interrupted and "KeyboardInterrupt" in interrupted
    assert "Resuming at step 4 " in Child(tmp_path, train_until_signal, signal.SIGUSR2, 8).wait_for_exit(7)
    assert "Resuming at step 12 of 12" in Child(tmp_path, train_tiny_run).wait_for_exit()
    assert_same_run(tmp_path, reference_store)


def train_in_thread():
    (thread := threading.Thread(target=train_tiny_run)).start()
    thread.join()


def test_training_works_outside_main_thread(tmp_path, reference_store):
    Child(tmp_path, train_in_thread).wait_for_exit()
    assert_same_run(tmp_path, reference_store)


def train_until_disk_full():
    import resource

    call_during_step(6, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
    train_tiny_run()


def test_full_disk_keeps_last_checkpoint(tmp_path, reference_store):
    last = Child(tmp_path, train_until_disk_full).wait_for_exit(1).splitlines()[-1]
    assert "File too large" in last and "checkpoint.safetensors was not written" in last
    assert not [*tmp_path.rglob(".partial-*"), *tmp_path.rglob(".tmp*")]
    assert "Resuming at step 4 " in Child(tmp_path, train_tiny_run).wait_for_exit()
    assert_same_run(tmp_path, reference_store)


@pytest.mark.parametrize(
    ("files", "message"),
    [("checkpoint.*", "previous checkpoint.\nResuming at step 4 "), ("checkpoint*", "the start.")],
)
def test_run_resumes_despite_truncated_checkpoints(tmp_path, reference_store, files, message):
    Child(tmp_path, train_until_signal, signal.SIGTERM, 6).wait_for_exit(143)
    for path in [*tmp_path.rglob(files), *tmp_path.rglob("history.csv")]:
        os.truncate(path, path.stat().st_size // 2)
    assert message in Child(tmp_path, train_tiny_run).wait_for_exit()
    assert_same_run(tmp_path, reference_store)


def train_with_tensorboard():
    train_tiny_run(tensorboard=True)


def assert_events_equal_history(store):
    run = open_run(*store.iterdir())
    events = EventAccumulator(str(run.path), purge_orphaned_data=True).Reload()
    history = run.history.set_index("step")
    assert set(events.Tags()["scalars"]) == set(history) >= {"triplet", "demo mAP"}
    for name, column in history.items():
        assert [point.step for point in events.Scalars(name)] == list(column.dropna().index)
        assert [point.value for point in events.Scalars(name)] == pytest.approx(list(column.dropna()))


def test_tensorboard_has_each_point_once_after_a_kill_and_for_a_stored_run(tmp_path):
    Child(tmp_path, train_until_signal, signal.SIGKILL, 7, True).wait_for_exit(-signal.SIGKILL)
    assert "Resuming at step 4 " in Child(tmp_path, train_with_tensorboard).wait_for_exit()
    assert_events_equal_history(tmp_path)

    for path in list(tmp_path.rglob("events.*")):
        path.unlink()
    assert "Training" not in Child(tmp_path, train_with_tensorboard).wait_for_exit()
    assert_events_equal_history(tmp_path)


def test_missing_tensorboard_is_rejected_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_RUNS", str(tmp_path))
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ModuleNotFoundError, match="pip install"):
        train_tiny_run(method="spt", tensorboard=True)
    assert not list(tmp_path.iterdir())
