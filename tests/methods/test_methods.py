"""The built-in methods' options, gradients and shared recipe."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from vgosl import create_model
from vgosl.inference.model_io import hash_model
from vgosl.methods.base import Batch
from vgosl.methods.registry import configure, find_method
from vgosl.rng import KeyedRNG
from vgosl.serialization import compute_checksum
from vgosl.training.optim import create_optimizer

TINY = {
    "profile": "paper",
    "backbone": "test_vit",
    "pretrained": False,
    "image_size": (128, 64),
    "drop_path": 0,
}


def make_model_and_batch(method, labels=None, **overrides):
    torch.manual_seed(0)
    labels = torch.arange(8) // 4 if labels is None else labels
    model = create_model(method, identities=8, cameras=2, **TINY | overrides)
    upper_half = (torch.arange(8) < 4).float()[None, :, None].expand(len(labels), 8, 4)
    model.prerequisite_models["selector"] = SimpleNamespace(compute_saliency=lambda images: upper_half)
    pixels = torch.randint(0, 256, (len(labels), 128, 64, 3), dtype=torch.uint8)
    batch = Batch(pixels, labels, cameras=torch.arange(len(labels)) % 2, draws=KeyedRNG(0))
    model.augment(batch)
    return model, batch


def assert_all_parameters_get_gradients(model, terms):
    sum(terms.values()).backward()
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.parametrize(
    "name",
    "baseline vgosl spt-baseline spt-selector spt vgosl-spt dpm dpm-spt vgosl-fast transreid".split(),  # noqa: SIM905
)
def test_find_method_knows_each_built_in_name(name):
    assert find_method(name).name == name


@pytest.mark.parametrize("method", ["baseline", "vgosl", "dpm"])
def test_triplet_warmup_scales_only_the_triplet_term(method):
    reference, batch = make_model_and_batch(method)
    expected = reference.losses(batch)
    model, batch = make_model_and_batch(method, triplet_warmup=(0.2, 0.6))
    for progress, weight in [(0.0, 0), (0.2, 0), (0.3, 0.25), (0.6, 1), (1.0, 1)]:
        model.set_progress(progress)
        torch.testing.assert_close(model.losses(batch), expected | {"triplet": weight * expected["triplet"]})


def test_triplet_warmup_of_zero_length_is_a_step():
    model, _ = make_model_and_batch("baseline", triplet_warmup=(0.5, 0.5))
    for progress, weight in [(0.49, 0), (0.5, 1)]:
        model.set_progress(progress)
        assert model.triplet_weight == weight


@pytest.mark.parametrize("probability", [0, 0.25, 1])
def test_camera_dropout_drops_that_fraction(probability):
    _, batch = make_model_and_batch("baseline", torch.zeros(400).long(), camera_dropout=probability)
    dropped = batch.cameras == -1
    assert dropped.float().mean() == pytest.approx(probability, abs=0.06)
    assert torch.equal(batch.cameras[~dropped], (torch.arange(400) % 2)[~dropped])


@pytest.mark.parametrize("method", ["baseline", "vgosl"])
def test_feature_after_neck_is_standardized_by_each_head(method):
    before, batch = make_model_and_batch(method)
    after, _ = make_model_and_batch(method, test_after_neck=True)
    names = [name for name in after.heads if name not in ("cropped", "erased")]
    for offset, name in enumerate(names, 1):
        after.heads[name].neck.running_mean += offset
        after.heads[name].neck.running_var *= 4
    offsets = torch.arange(1, len(names) + 1).repeat_interleave(64)
    expected = (before.eval().features(batch.images) - offsets) / 2
    torch.testing.assert_close(after.eval().features(batch.images), expected, atol=1e-4, rtol=0)


def test_dpm_feature_after_neck_is_centered():
    model, batch = make_model_and_batch("dpm", test_after_neck=True)
    model.eval().heads["whole"].neck.running_mean += 1
    expected = F.normalize(model.backbone(batch.images) - 1) / 2**0.5
    torch.testing.assert_close(model(batch.images)[:, :64], expected, atol=1e-5, rtol=0)


def test_gate_lr_scales_only_the_gate():
    model, _ = make_model_and_batch("vgosl", optimiser="adamw", gate_lr=7.0)
    groups = create_optimizer(dict(model.named_parameters()), model.config).param_groups
    scaled = {parameter for group in groups if group["scale"] == 7 for parameter in group["params"]}
    assert scaled == set(model.pvm.gate.parameters())


@pytest.mark.parametrize("pvm", [False, True])
@pytest.mark.parametrize("obs", [False, True])
def test_vgosl_ablations_train_every_parameter(obs, pvm):
    model, batch = make_model_and_batch("vgosl", obs=obs, pvm=pvm)
    terms = model.losses(batch)
    assert ("visibility" in terms) == (obs and pvm) and len(model.heads) == (7 if obs else 5)
    assert_all_parameters_get_gradients(model, terms)
    assert model(batch.images).shape == (8, 5 * 64)


def test_vgosl_visibility_targets_describe_the_erased_view():
    model, batch = make_model_and_batch("vgosl", rearrange=True, erase=1.0)
    changed = (batch.extra["erased"] != model.preprocess_pixels(batch.pixels)).any(1).float()
    visible = (F.avg_pool2d(changed, 16, stride=12) < 0.5).flatten(1).float()
    torch.testing.assert_close(batch.extra["visible"], visible[:, model.part_branch.table].mean(-1))


@pytest.mark.parametrize(("probability", "donor"), [(0, "oiou"), (1, "random")])
def test_spt_mixes_with_the_transfer_probability(probability, donor):
    _, batch = make_model_and_batch("spt", transfer_probability=probability, donor=donor)
    assert batch.stats["mixed"] == probability


@pytest.mark.parametrize("method", ["spt", "vgosl-spt", "dpm-spt"])
def test_spt_methods_use_the_hook_and_the_ignored_labels(method):
    totals = set()
    for overrides in ({"transfer_probability": 0}, {"class_ignoring": False}, {}):
        options = {"stride": 12, "transfer_probability": 1} | overrides
        model, batch = make_model_and_batch(method, torch.arange(8), **options)
        totals.add(sum(model.losses(batch).values()).item())
    assert len(totals) == 3


@pytest.mark.parametrize(("parts", "part_terms"), [(4, {"parts", "places"}), (0, set())])
def test_vgosl_fast_trains_every_parameter(parts, part_terms):
    model, batch = make_model_and_batch("vgosl-fast", torch.arange(20) // 4, parts=parts)
    terms = model.losses(batch)
    assert set(terms) == {"identity", "contrastive"} | part_terms
    assert_all_parameters_get_gradients(model, terms)
    assert model.eval()(batch.images).shape == (20, (1 + parts) * 64)


def test_vgosl_fast_rejects_fractions_above_one():
    with pytest.raises(ValueError, match="add up to 1"):
        make_model_and_batch("vgosl-fast", occluded=0.8)


def test_overlapping_inference_contexts_restore_training_mode_last():
    model, _ = make_model_and_batch("baseline")
    model.heads.eval()
    first, second = model.inference_context(), model.inference_context()
    with torch.enable_grad():  # contexts of one thread that end out of order would leave gradients off
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert not any(module.training for module in model.modules())
        second.__exit__(None, None, None)
    assert model.backbone.training and not model.heads.training


@pytest.mark.parametrize("size", ["small", "medium", "large"])
def test_vgosl_fast_size_is_the_same_model_at_every_profile(size):
    cpu, paper = (configure("vgosl-fast", size=size, profile=name).to_json() for name in ("cpu", "paper"))
    assert {name for name in cpu if cpu[name] != paper[name]} == {"profile", "benchmark", "dataset", "tests"}
    assert configure("vgosl-fast", size=size, profile="cpu", epochs=3).epochs == 3


def test_vgosl_fast_rejects_an_unknown_size():
    with pytest.raises(ValueError, match="Did you mean 'small'"):
        configure("vgosl-fast", size="smal")


def test_vgosl_fast_hash_covers_only_the_released_options_by_default():
    model = create_model("vgosl-fast", **TINY)
    released = ["occluded", "partial", "spliced", "light", "parts", "contrastive_weight", "unknown_camera"]
    released += [
        "temperature",
        "cos_margin",
        "scale",
        "method",
        "backbone",
        "image_size",
        "stride",
        "camera_weight",
    ]
    settings = {name: model.config.to_json()[name] for name in released}
    assert hash_model(model) == compute_checksum(model.state_dict(), {"settings": settings, "cameras": ()})[:16]
