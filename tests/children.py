"""Child processes for training and fault injection, forked from a server that has already imported torch."""

import multiprocessing
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import distributed as dist

import vgosl
from vgosl.experiments.store import open_run

needs_fork = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")


def make_tiny_request(**overrides):
    "Return the request of a run with 3 epochs of 4 steps, which is scored after each epoch."
    demo = vgosl.load_dataset("demo")
    data = replace(demo, train=demo.train[:64:2], query=demo.query[:7], gallery=demo.gallery[:31])
    model = {"method": "baseline", "profile": "demo", "backbone": "test_vit", "pretrained": False}
    recipe = {"epochs": 3, "batch_identities": 2, "drop_path": 0.3, "eval_every": 1, "precision": "float32"}
    return model | recipe | {"dataset": data, "tests": [data], "device": "cpu"} | overrides


def train_tiny_run(**overrides):
    return vgosl.train(**make_tiny_request(**overrides))


def _run_child(function, arguments, environment, log):
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    torch.set_num_threads(1)
    if rendezvous_file := environment.get("RENDEZVOUS_FILE"):  # replaces torchrun's TCP server
        rank_and_size, rendezvous = (int(environment["RANK"]), int(environment["WORLD_SIZE"])), dist.rendezvous
        dist.rendezvous = lambda url: rendezvous(Path(rendezvous_file).as_uri(), *rank_and_size)
    function(*arguments)


class Child:
    "Calls `function` in a new process, with `store` as its runs directory."

    def __init__(self, store, function, *arguments, **environment):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["warm", "children"])
        self.log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115 (it lives as long as this object)
        environment = os.environ | environment | {"VGOSL_RUNS": str(store)}
        self.process = context.Process(
            target=_run_child, args=(function, arguments, environment, self.log.name), daemon=True
        )
        with pytest.MonkeyPatch.context() as patch:  # the server does not inherit `sys.path`
            patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
            self.process.start()

    def wait_for_exit(self, code=0):
        "Wait for the process, assert that it exits with `code`, and return its standard error."
        self.process.join(300)
        exit_code, text = self.process.exitcode, self.log.read()
        self.process.kill()
        assert exit_code == code, text
        return text


def start_ranks(store, function, *arguments, processes=2):
    "Start `processes` children with torchrun's environment. They communicate over the loopback interface only."
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = {"WORLD_SIZE": str(processes), "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    shared["RENDEZVOUS_FILE"] = f"{tempfile.mkdtemp(dir=store.parent)}/rendezvous"
    return [
        Child(store, function, *arguments, RANK=str(rank), LOCAL_RANK=str(rank), **shared)
        for rank in range(processes)
    ]


def assert_same_run(store, reference_store, tolerance=0.0):
    "Assert that the single run of each store has the same weights, history, scores and files."
    actual, expected = (open_run(*each.glob("baseline-*")) for each in (store, reference_store))
    torch.testing.assert_close(actual.load().state_dict(), expected.load().state_dict(), atol=tolerance, rtol=0)
    for first, second in [(actual.scores, expected.scores), (actual.history, expected.history)]:
        first, second = (frame.drop(columns="seconds", errors="ignore") for frame in (first, second))
        pd.testing.assert_frame_equal(first, second, atol=tolerance, rtol=0)
    assert actual.history.seconds.is_monotonic_increasing

    def list_files(run):
        return {path.name for path in run.path.rglob("*") if not path.name.startswith(("events", ".lease"))}

    assert list_files(actual) == list_files(expected)
    assert [path.name for path in actual.path.glob("*.safetensors")] == ["weights.safetensors"]
