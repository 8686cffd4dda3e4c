import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import vgosl
from vgosl.analysis.explain import compute_class_attention, compute_grad_cam, explain, find_last_full_block
from vgosl.methods.baseline import Baseline

TINY = {"profile": "demo", "backbone": "test_vit", "pretrained": False}
METHODS = [
    "baseline",
    "vgosl",
    "vgosl-fast",
    "dpm",
    "spt-baseline",
    "spt-selector",
    "spt",
    "vgosl-spt",
    "dpm-spt",
]


@pytest.fixture(scope="module")
def paths():
    return list(vgosl.load_dataset("demo:occluded").query.path[:2])


@pytest.fixture
def model():
    torch.manual_seed(0)
    return vgosl.create_model("vgosl", **TINY).eval()


def test_class_attention_matches_multihead_attention(model):
    image, backbone, block = torch.randn(1, 3, 128, 64), model.backbone, model.backbone.blocks[-1]
    tokens = block.norm1(backbone.forward_trunk(backbone.embed_tokens(image)))
    reference = nn.MultiheadAttention(tokens.shape[2], block.attn.num_heads, batch_first=True)
    reference.in_proj_weight, reference.in_proj_bias = block.attn.qkv.weight, block.attn.qkv.bias
    _, expected = reference(tokens[:, :1], tokens[:, 1:], tokens[:, 1:])
    torch.testing.assert_close(compute_class_attention(model, image).flatten(), expected.flatten())


def test_grad_cam_is_zero_for_a_zero_direction(model):
    image = torch.randn(1, 3, 128, 64)
    with torch.no_grad():
        assert not compute_grad_cam(model, image, 0 * model(image)).any()


def test_explain_leaves_no_gradients_or_hooks(model, paths):
    explain(model, paths)
    assert find_last_full_block(model, torch.zeros(1, 3, 128, 64)) == len(model.backbone.blocks) - 1
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(block._forward_pre_hooks for block in model.backbone.blocks)


def test_explain_accepts_paths_images_and_arrays(model, paths):
    expected, image = explain(model, paths).saliency[1], Image.open(paths[1]).convert("RGB")
    for source in (paths[1], image, np.asarray(image)):
        np.testing.assert_allclose(explain(model, source).saliency[0], expected, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_explain_supports_every_method(method, paths):
    torch.manual_seed(0)
    model = vgosl.create_model(method, **TINY)
    result = explain(model, paths[0])
    assert result.saliency.shape == result.attention.shape == (1, *model.backbone.grid)
    assert np.isfinite(result.saliency).all()
    assert result.attention.sum() == pytest.approx(1) and result.saliency.max() == 1
    assert (result.visibility is None) == ("no gate" in repr(result)) == (not hasattr(model, "visibility"))
    assert (result.selection is not None) == (method == "spt-selector")


@pytest.mark.parametrize(("option", "note"), [("pvm", "no gate"), ("obs", "only weights")])
def test_explain_notes_a_disabled_component(option, note, paths):
    assert note in repr(explain(vgosl.create_model("vgosl", **{option: False}, **TINY), paths))


@pytest.mark.slow
def test_explain_loads_the_selector_of_a_run(paths):
    run = vgosl.train("spt", max_steps=1, tests=(), stride=12, **TINY)
    result, selector = explain(run, paths), run.prerequisites["selector"].load()
    expected = selector.compute_saliency(selector.preprocess_pixels(torch.from_numpy(result.pixels)))
    np.testing.assert_allclose(result.selection, expected, atol=1e-5)
    assert "Selection" in explain(str(run.path), paths).render_overlays(1)
    for source in (run.load(), run.path / "weights.safetensors"):
        assert "run directory" in repr(explain(source, paths))


def test_explain_supports_dropped_patches_and_a_custom_gate(paths):
    class TopHalf(Baseline):
        def features(self, images, cameras=None):
            trunk = self.backbone.forward_trunk(self.backbone.embed_tokens(images))
            return self.backbone.forward_global_feature(trunk[:, :17])

        def visibility(self, images, cameras=None):
            return images.new_tensor([[1, 0]])

    result = explain(vgosl.create_model(TopHalf, **TINY), paths * 5)
    assert list(result.render_overlays(0)) == ["Image", "Attention", "Saliency"]
    assert "last block that" in repr(result)
    assert {"Gate", "1.00", "0.00"} < {text.get_text() for text in result.plot([9]).axes[0].texts}


def test_explain_rejects_invalid_arguments(model, paths):
    with pytest.raises(ValueError, match="no images"):
        explain(model, [])
    with pytest.raises(ValueError, match="one camera"):
        explain(model, paths, [1])
    with pytest.raises(TypeError, match="not int"):
        explain(3, paths)


def test_explain_rejects_unknown_camera_labels(paths):
    model = vgosl.create_model("baseline", cameras=2, **TINY)
    with pytest.raises(ValueError, match="knows none of the labels"):
        explain(model, paths, ["cam1", "cam2"])
