from vgosl.methods.registry import configure, create_model
from vgosl.models.blocks import Block
from vgosl.reporting import complexity, timings

TINY = {"profile": "demo", "backbone": "test_vit", "pretrained": False}


def test_count_multiply_adds_restores_the_model_state():
    model = create_model(**TINY)
    complexity.count_multiply_adds(model)
    assert model.training
    assert not any(layer.dense for layer in model.modules() if isinstance(layer, Block))


def test_time_forward_passes_runs_the_backbone_once_per_view(monkeypatch):
    model, calls = create_model(**TINY), []
    model.backbone.patch_embed.register_forward_hook(lambda *_: calls.append(1))
    monkeypatch.setattr(complexity, "build_random_model", lambda *_: model)
    assert complexity.time_forward_passes({"a": configure(**TINY)}, {"a": 3}, rounds=1)["a"] > 0
    assert len(calls) == 2 * 3  # A warm-up round and a timed one


def test_time_interleaved_returns_the_lowest_decile_without_the_warm_up(monkeypatch):
    times = iter([0.001, *range(21, 0, -1)])
    monkeypatch.setattr(timings, "timeit", lambda call, number: next(times))
    assert timings.time_interleaved({"a": lambda: None}, rounds=21)["a"] == 3
