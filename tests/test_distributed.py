"""A run on several ranks equals the same run in a single process."""

import os
import shutil
import signal
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from annotated_methods import Annotated
from children import Child, assert_same_run, make_tiny_request, needs_fork, start_ranks, train_tiny_run
from test_faults import call_during_step, train_until_signal
from torch import distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook
from trainers import create_tiny_trainer

from vgosl.distributed import all_gather_json, get_rank, get_world_size, process_group, run_standalone
from vgosl.experiments.jobs import Planner
from vgosl.experiments.locks import lock_directory
from vgosl.experiments.trainer_evaluator import DistributedEvaluator
from vgosl.inference.evaluation import Evaluator
from vgosl.methods.baseline import Baseline
from vgosl.methods.registry import BUILT_IN

pytestmark = [needs_fork, pytest.mark.slow]


class UnevenGroups(Baseline):
    "Runs the blocks on groups of 1, 3 and 4 samples of different lengths, and has an unused head."

    def build(self):
        super().build()
        self.add_head("unused")

    def losses(self, batch):
        backbone, features = self.backbone, []
        for index, group in enumerate(backbone.embed_tokens(batch.images, batch.cameras).split([1, 3, 4])):
            draws = batch.draws / str(index)
            features.append(
                backbone.forward_global_feature(backbone.forward_trunk(group[:, : 9 + index], draws), draws)
            )
        return self.supervise("whole", torch.cat(features), batch.labels)


def run_two_steps(method, device):
    "Return the gradients, losses and final state of two steps, and the batch sizes of the first block."
    trainer, gradients, rows = create_tiny_trainer(method, device), [], []
    trainer.model.backbone.blocks[0].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))

    def record_gradients(optimizer, *_):
        trained = trainer.parameter_sets[trainer.optimizers.index(optimizer)]
        gradients.append({name: p.grad.clone() for name, p in trained.items() if p.grad is not None})

    with register_optimizer_step_pre_hook(record_gradients):
        reports = [trainer.step() for _ in range(2)]
    assert reports[0][1].get("mixed", 1) > 0
    return [gradients, reports, trainer.model.state_dict(), trainer.model.training_state], rows


def compare_gradients(device):
    device = f"cuda:{get_rank()}" if device == "cuda" else device
    methods = [*BUILT_IN, UnevenGroups, Annotated]
    single = {method: run_two_steps(method, device) for method in methods[get_rank() :: 2]}  # half per rank
    with process_group():
        sharded = {method: run_two_steps(method, device) for method in methods}
    for method, (expected, batch_sizes) in single.items():
        actual, shard_sizes = sharded[method]
        torch.testing.assert_close(actual, expected, atol=1e-10, rtol=0, msg=partial("{}: {}".format, method))
        assert shard_sizes == [(rows + 1) // 2 for rows in batch_sizes], method


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_sharded_gradients_equal_single_process(tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("fewer than two GPUs")
    for child in start_ranks(tmp_path / "runs", compare_gradients, device):
        child.wait_for_exit()


def compare_convolutional_backbones():
    def train_state(backbone):
        trainer = create_tiny_trainer("vgosl-fast", backbone=backbone, camera_weight=0.0, drop_path=0.0)
        trainer.step()
        return trainer.model.state_dict()

    backbones = ["test_resnet", "test_convnext"]  # with and without BatchNorm
    expected = [train_state(backbone) for backbone in backbones]
    with process_group():
        torch.testing.assert_close(
            [train_state(backbone) for backbone in backbones], expected, atol=1e-10, rtol=0
        )


def test_convolutional_backbones_on_two_ranks_equal_single_process(tmp_path):
    for child in start_ranks(tmp_path / "runs", compare_convolutional_backbones):
        child.wait_for_exit()


def compare_embeddings():
    model, data = create_tiny_trainer("dpm", dtype=torch.float32).model, make_tiny_request()["dataset"]
    with process_group():
        for frame in (data.query[:1], data.query, data.gallery):
            sharded, single = (
                evaluator_class(model).embed(frame, True)
                for evaluator_class in (DistributedEvaluator, Evaluator)
            )
            np.testing.assert_allclose(np.asarray(sharded), np.asarray(single), atol=1e-5)
            assert sharded.metric is model.metric
        if get_rank() == 1:  # a collective on one rank would deadlock
            with run_standalone():
                assert (get_rank(), get_world_size(), all_gather_json(7)) == (0, 1, [7])


def test_three_processes_embed_each_image_once(tmp_path):
    for child in start_ranks(tmp_path / "runs", compare_embeddings, processes=3):
        child.wait_for_exit()


# Adam would amplify the rounding error of a near-zero gradient to a full update.
SGD = {"optimiser": "sgd", "lr": 1e-3}


def train_until_last_rank_signal(step):
    if get_rank() == int(os.environ.get("WORLD_SIZE", "1")) - 1:  # only the last rank receives the signal
        call_during_step(step, lambda: signal.raise_signal(signal.SIGTERM))
    train_tiny_run(**SGD)


def test_run_resumes_with_different_world_size(tmp_path):
    Child(tmp_path / "single", train_until_last_rank_signal, None).wait_for_exit()
    Child(store := tmp_path / "runs", train_until_last_rank_signal, 3).wait_for_exit(143)
    first, second = (child.wait_for_exit(143) for child in start_ranks(store, train_until_last_rank_signal, 6))
    assert "Resuming at step 3 " in first and "2 × cpu" in first
    assert "Training" not in second and "Resuming" not in second
    assert "Resuming at step 9 " in Child(store, train_until_last_rank_signal, None).wait_for_exit()
    assert_same_run(store, tmp_path / "single", tolerance=1e-4)


def train_repeatedly():
    "Raise on all ranks, then train a method with a prerequisite, then request the stored run."
    with pytest.raises(ValueError, match="request different runs"):
        train_tiny_run(seed=get_rank())
    runs = [train_tiny_run(method="spt", max_steps=2, tensorboard=True) for _ in range(2)]
    with process_group():
        results = all_gather_json([[run.key, run.scores.mAP.item(), len(run.history)] for run in runs])
    assert results[0][0] == results[0][1] == results[1][0] == results[1][1]
    assert len(list(runs[0].path.glob("events.*"))) == 1


def test_train_returns_same_run_on_every_rank(tmp_path):
    first, _ = (child.wait_for_exit() for child in start_ranks(tmp_path / "runs", train_repeatedly))
    assert first.count("Training spt ") == first.count("Training spt-selector ") == 1


def train_with_failure(failure, failing_rank, directory):
    "A rank that raises stays alive until the other has stopped, as in a script that catches the error."
    if get_rank() == failing_rank and failure == "dies":
        train_until_signal(signal.SIGKILL, 6)
    if get_rank() != failing_rank:
        try:
            train_tiny_run()
        finally:
            (directory / "stopped").touch()
    call_during_step(6, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:  # which keeps the trainer alive too
        train_tiny_run()
    while caught and not (directory / "stopped").exists():
        time.sleep(0.05)


@pytest.mark.parametrize(("failure", "failing_rank"), [("dies", 0), ("raises", 1)])
def test_failing_rank_stops_other_rank(tmp_path, failure, failing_rank):
    children = start_ranks(store := tmp_path / "runs", train_with_failure, failure, failing_rank, tmp_path)
    assert "Another process of this run has stopped" in children[1 - failing_rank].wait_for_exit(1)
    children[failing_rank].wait_for_exit(-signal.SIGKILL if failure == "dies" else 0)
    assert "Resuming at step 4 " in Child(store, train_tiny_run).wait_for_exit()


def train_with_short_timeout():
    "Train in a default group that the script created, whose timeout is shorter than the wait for the lease."
    dist.init_process_group("gloo", store=next(dist.rendezvous("env://"))[0], rank=get_rank(), world_size=2)
    dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
    assert len(train_tiny_run().history) == 12 and dist.is_initialized()


def test_ranks_wait_for_lease_and_reuse_stored_run(tmp_path, monkeypatch):
    Child(tmp_path / "other", train_tiny_run).wait_for_exit()
    monkeypatch.setenv("VGOSL_RUNS", str(store := tmp_path / "runs"))
    with lock_directory(directory := Planner().create_job(make_tiny_request()).path):
        first, second = start_ranks(store, train_with_short_timeout)
        while "Waiting" not in Path(first.log.name).read_text():
            assert first.process.is_alive(), first.wait_for_exit()
            time.sleep(0.05)
        time.sleep(0.5)
        shutil.copytree(tmp_path / "other" / directory.name, directory, dirs_exist_ok=True)
    assert "Training" not in first.wait_for_exit() + second.wait_for_exit()


def test_indivisible_batch_is_rejected_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_RUNS", str(tmp_path))
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ValueError, match=r"among 3 processes. Start one of 1, 2, 4, 8 .*batch_identities=3"):
        train_tiny_run()
    assert not list(tmp_path.iterdir())
