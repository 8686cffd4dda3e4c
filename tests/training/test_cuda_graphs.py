"""A training step never synchronizes with the GPU, and CUDA graphs and compiled blocks equal eager execution."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from annotated_methods import Annotated
from torch.overrides import TorchFunctionMode
from trainers import create_tiny_trainer

from vgosl import create_model, load_dataset
from vgosl.methods.baseline import Baseline
from vgosl.methods.registry import BUILT_IN
from vgosl.rng import KeyedRNG
from vgosl.training.loop import fit

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")


class NoBlockingCopies(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs := kwargs or {}))
        copies = function in (torch.Tensor.to, torch.tensor, torch.as_tensor)
        if copies and result.is_meta and not getattr(args[0], "is_meta", False):
            assert kwargs.get("non_blocking"), "a blocking copy to the device"
        if function is torch.Tensor.new_tensor:
            assert not result.is_meta, "a blocking copy to the device"
        return result


@pytest.fixture
def run_meta_step(monkeypatch):
    "A function that runs a step on the `meta` device, where any read raises an error."
    generator = torch.Generator  # `meta` has no generator, autocast or fused optimizer
    monkeypatch.setattr("vgosl.training.optim.SGD", lambda groups, **_: torch.optim.SGD(groups))

    def run_step(method, **overrides):
        trainer = create_tiny_trainer(method, "meta", torch.float32, **overrides)
        with monkeypatch.context() as patch, NoBlockingCopies():
            patch.setattr(torch, "Generator", lambda device=None: generator())
            patch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
            return trainer.step()[0]

    return run_step


@pytest.mark.parametrize("method", [*BUILT_IN, Annotated])
def test_step_reads_nothing_from_device(run_meta_step, method):
    assert all(term.is_meta for term in run_meta_step(method).values())


@pytest.mark.parametrize(
    ("method", "backbone"), [("vgosl", "eva02_tiny_patch14_224"), ("vgosl-fast", "test_vit3")]
)
def test_step_of_other_transformers_reads_nothing_from_device(run_meta_step, method, backbone):
    terms = run_meta_step(method, backbone=backbone, depth=2, label_smoothing=0.1)
    assert all(term.is_meta for term in terms.values())


@pytest.mark.parametrize(
    "synchronize",
    [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero, bool, lambda x: torch.ones(1).to(x.device)],
)
def test_meta_step_detects_synchronization(run_meta_step, synchronize):
    class Synchronizing(Baseline):
        def losses(self, batch):
            synchronize(batch.labels[:1])
            return super().losses(batch)

    with pytest.raises((RuntimeError, NotImplementedError, AssertionError), match=r"(?i)meta|blocking|nonzero"):
        run_meta_step(Synchronizing)


@needs_cuda
@pytest.mark.parametrize("precision", ["auto", "float16"])
@pytest.mark.parametrize("method", [*BUILT_IN, Annotated])
def test_step_on_cuda_never_synchronizes(method, precision):
    trainer = create_tiny_trainer(method, "cuda", torch.float32, precision=precision)
    for _ in range(3):  # these set up the optimizer, the loss scale and the graph
        trainer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms, _ = trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(term.isfinite() for term in terms.values())


def run_six_steps(trainer):
    return [trainer.step() for _ in range(6)], trainer.model.state_dict()


@pytest.mark.parametrize("method", [*BUILT_IN, Annotated])
def test_static_batch_gives_same_steps(method):
    eager, static = create_tiny_trainer(method), create_tiny_trainer(method)
    static.use_cuda_graphs = True
    torch.testing.assert_close(run_six_steps(static), run_six_steps(eager), atol=1e-10, rtol=0)


def test_subclass_does_not_inherit_replayable():
    class Subclass(Baseline):
        pass

    assert Baseline.replayable and not Subclass.replayable


def create_eager_trainer(monkeypatch, trainer, *arguments, **overrides):
    monkeypatch.setattr(type(trainer.model), "replayable", False)
    return create_tiny_trainer(*arguments, **overrides)


@needs_cuda
@pytest.mark.parametrize("method", [*BUILT_IN, Annotated])
def test_replayed_steps_equal_eager_steps(method, monkeypatch):
    replayed = create_tiny_trainer(method, "cuda")
    eager = create_eager_trainer(monkeypatch, replayed, method, "cuda")
    assert replayed.use_cuda_graphs and not eager.use_cuda_graphs
    torch.testing.assert_close(run_six_steps(replayed), run_six_steps(eager), atol=1e-6, rtol=0)


@needs_cuda
def test_compiled_steps_equal_eager_steps(monkeypatch):
    overrides = {"backbone": "vit_small_patch16_224", "depth": 3, "lr": 1e-5}
    torch._dynamo.utils.counters.clear()
    compiled = create_tiny_trainer("vgosl", "cuda", torch.float32, **overrides)
    eager = create_eager_trainer(monkeypatch, compiled, "vgosl", "cuda", torch.float32, **overrides)
    results = [(run_six_steps(each)[0], each.optimizers[0].state_dict()["state"]) for each in (compiled, eager)]
    torch.testing.assert_close(*results, atol=2e-2, rtol=1e-2)  # the momentum sums the gradients
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]


@needs_cuda
def test_drop_path_on_cuda_equals_cpu():
    block = create_tiny_trainer("baseline").model.backbone.blocks[-1]
    tokens = torch.randn(16, 9, 64, dtype=torch.float64)
    skipped = block(tokens, KeyedRNG(0))
    torch.testing.assert_close(block.cuda()(tokens.cuda(), KeyedRNG(0)).cpu(), skipped)


@needs_cuda
def test_embed_preserves_order_on_cuda():
    model = create_model("baseline", profile="demo", backbone="test_vit", pretrained=False, precision="float32")
    paths = list(load_dataset("demo").query.path[:50])
    expected = np.tile(model.cpu().embed(paths), (100, 1))
    np.testing.assert_allclose(model.cuda().embed(100 * paths), expected, atol=1e-3)


@needs_cuda
def test_cuda_checkpoint_resumes_on_cpu(tmp_path):
    def raise_interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(create_tiny_trainer("dpm", "cuda", torch.float32), tmp_path, raise_interrupt)
    on_gpu = pd.read_csv(tmp_path / "history.csv")
    fit(create_tiny_trainer("dpm", "cpu", torch.float32), tmp_path)
    history = pd.read_csv(tmp_path / "history.csv")
    assert len(history) == 12 and history[:4].equals(on_gpu)
