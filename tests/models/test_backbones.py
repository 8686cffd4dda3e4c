"""Every family of backbones: its features against timm's, and its use by the methods."""

from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
from children import make_tiny_request, train_tiny_run
from torch import nn
from trainers import create_tiny_trainer

import vgosl
from vgosl.config import Config
from vgosl.experiments.jobs import Planner
from vgosl.methods.registry import configure, create_backbone
from vgosl.models import user_modules
from vgosl.models.blocks import Block
from vgosl.training.checkpoint import load_checkpoint, save_checkpoint

NARROW = {"embed_dim": 32, "depth": 2, "num_heads": 2}
TRANSFORMERS = {
    "vit_large_patch14_dinov2": NARROW | {"img_size": 224},  # LayerScale; the native 518 pixels take too long
    "vit_small_patch14_reg4_dinov2": NARROW | {"img_size": 224},  # registers
    "vit_small_patch16_dinov3": NARROW,  # rotary positions only, and registers
    "vit_base_patch16_clip_224": NARROW,  # a norm before the blocks
    "vit_base_patch16_siglip_224": NARROW,  # attention pooling, without a class token
    "eva02_tiny_patch14_224": NARROW,  # rotary and learned positions, and mean pooling
    "vit_small_patch16_rope_mixed_224": NARROW,  # learned rotary frequencies
    "deit3_small_patch16_224": NARROW,  # no position for the class token
    "deit_tiny_distilled_patch16_224": NARROW,
}
OTHERS = {
    "swin_tiny_patch4_window7_224": {"embed_dim": 8, "depths": (2, 1, 1, 1), "num_heads": (1, 1, 2, 2)},
    "convnext_atto": {"dims": (8, 8, 16, 16), "depths": (1, 1, 1, 1)},
    "resnet50": {"layers": (1, 1, 1, 1), "channels": (4, 4, 8, 8)},
    "mobilenetv3_small_050": {},  # the global feature is wider than the map
    "beit_base_patch16_224": NARROW,  # a sequence of tokens, with relative position biases
}
FAMILIES = TRANSFORMERS | OTHERS
DINOV3, SIGLIP, RESNET = "vit_small_patch16_dinov3", "vit_base_patch16_siglip_224", "resnet50"
IMAGES = list(np.random.default_rng(0).integers(0, 256, (3, 128, 64, 3), dtype=np.uint8))


@pytest.fixture(autouse=True)
def shrink_timm_models(monkeypatch):
    "Build each family narrow and shallow. Every weight is perturbed, so that no layer is an identity."
    create_model = timm.create_model

    def create_small_model(name, **options):
        model = create_model(name, **FAMILIES.get(name, {}) | options)
        for parameter in model.parameters():
            if not parameter.is_meta:
                parameter.data += 0.1 * torch.randn_like(parameter)
        return model

    monkeypatch.setattr(timm, "create_model", create_small_model)


class Stripes(nn.Module):
    "A user's network, which returns a map, a feature or both."

    def __init__(self, output="map"):
        super().__init__()
        self.stem, self.norm, self.output = nn.Conv2d(3, 8, 16, stride=16), nn.BatchNorm2d(8), output

    def forward(self, images):
        x = self.norm(self.stem(images))
        return {"map": x, "feature": x.amax((2, 3)), "pair": (x.amax((2, 3)), x), "tokens": x.flatten(2)}[
            self.output
        ]


def create_untrained_model(method, backbone, **overrides):
    settings = {"profile": "demo", "pretrained": False, "precision": "float32"}
    return vgosl.create_model(method, 8, 4, backbone=backbone, **settings | overrides)


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_features_equal_timms_at_native_size(name):
    torch.manual_seed(0)
    reference = timm.create_model(name, num_classes=0).eval()
    size = 256 if name == DINOV3 else 224
    stride = reference.patch_embed.patch_size[0] if name in TRANSFORMERS else 32
    config = configure("baseline", profile="paper", backbone=name, image_size=(size, size), stride=stride)
    torch.manual_seed(0)
    backbone, images = create_backbone(config).eval(), torch.randn(2, 3, size, size)

    global_feature, local_features = backbone.forward_features(images)
    torch.testing.assert_close(global_feature, reference(images), atol=1e-4, rtol=1e-4)
    indices = [-2] if name in TRANSFORMERS else 1
    (expected,) = reference.forward_intermediates(images, indices=indices, intermediates_only=True)
    assert backbone.grid == expected.shape[2:]
    assert local_features.shape == (2, expected[0, 0].numel(), backbone.embed_dim)
    if name in TRANSFORMERS or name == RESNET or name.startswith("convnext"):  # the others end in a norm
        torch.testing.assert_close(local_features, expected.flatten(2).mT, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [DINOV3, "vit_small_patch16_rope_mixed_224"])
@torch.no_grad()
def test_rotary_positions_equal_timms_on_a_tall_grid(name):
    reference, images = (
        timm.create_model(name, num_classes=0, img_size=(128, 64)).eval(),
        torch.randn(2, 3, 128, 64),
    )
    backbone = create_untrained_model("baseline", reference, camera_weight=0.0).backbone.eval()
    torch.testing.assert_close(backbone(images), reference(images), atol=1e-4, rtol=1e-4)


def test_layer_scale_and_registers_use_the_fast_blocks():
    assert {
        type(x) for x in create_untrained_model("baseline", "vit_small_patch14_reg4_dinov2").backbone.blocks
    } == {Block}


@torch.no_grad()
def test_class_scores_of_rotary_block_give_timms_attention():
    backbone = create_untrained_model(
        "baseline", "eva02_tiny_patch14_224", test_after_neck=False
    ).backbone.eval()
    block, tokens = backbone.blocks[0], backbone.embed_tokens(torch.randn(2, 3, 128, 64))
    scores, weights = block.compute_class_scores(tokens), []
    block.block.attn.fused_attn = False
    block.block.attn.attn_drop.register_forward_hook(lambda _, inputs, output: weights.append(output))
    block(tokens)
    expected = weights[0].log().mean(2)[..., 1:]  # the mean query's logits, up to a constant
    torch.testing.assert_close(scores.softmax(-1), expected.softmax(-1))


@pytest.mark.parametrize(
    ("method", "name"),
    [
        *(("vgosl-fast", name) for name in (*OTHERS, DINOV3, SIGLIP)),
        *(("vgosl-spt", name) for name in TRANSFORMERS),
        *(("dpm", name) for name in (DINOV3, SIGLIP, "deit_tiny_distilled_patch16_224")),
        ("baseline", RESNET),
    ],
)
def test_method_trains_saves_and_explains(method, name, tmp_path):
    trainer = create_tiny_trainer(
        method, dtype=torch.float32, backbone=name, camera_weight=float(name in TRANSFORMERS)
    )
    model, initial = trainer.model, deepcopy(trainer.model)
    terms, _ = trainer.step()
    assert all(term.isfinite() for term in terms.values())
    assert model.weights_id != initial.weights_id
    first_kernel = next(name for name, x in model.backbone.named_parameters() if x.ndim == 4)
    assert not model.backbone.get_parameter(first_kernel).equal(initial.backbone.get_parameter(first_kernel))

    vgosl.save_model(model, path := tmp_path / "model.safetensors")
    np.testing.assert_array_equal(vgosl.load_model(path, "cpu").embed(IMAGES), model.embed(IMAGES))
    explanation = vgosl.explain(model, IMAGES[:1])
    assert explanation.saliency.shape == (1, *model.backbone.grid) and np.isfinite(explanation.saliency).all()
    assert (explanation.attention is not None) == (name in TRANSFORMERS)
    assert explanation.render_overlays(0)["Saliency"].shape == (128, 64, 3)


@pytest.mark.parametrize("name", [SIGLIP, "vit_small_patch14_reg4_dinov2"])
def test_selector_trains_with_other_prefix_tokens(name):
    trainer = create_tiny_trainer("spt-selector", dtype=torch.float32, backbone=name, selector_terms="code")
    assert all(term.isfinite() for term in trainer.step()[0].values())


@pytest.mark.parametrize("name", [DINOV3, RESNET, "swin_tiny_patch4_window7_224"])
def test_resumed_training_equals_uninterrupted_training(name, tmp_path):
    overrides = {"backbone": name, "camera_weight": 0.0, "layer_decay": 0.8, "optimiser": "adamw"}
    first, second = (create_tiny_trainer("vgosl-fast", dtype=torch.float32, **overrides) for _ in range(2))
    first.step()
    save_checkpoint(first, tmp_path, "history")
    first.step()
    load_checkpoint(second, tmp_path)
    second.step()
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", [DINOV3, SIGLIP, RESNET])
def test_init_keeps_the_vectors_of_unknown_cameras(name, tmp_path):
    source = create_untrained_model("baseline", name, test_after_neck=False)
    vgosl.save_model(source, path := tmp_path / "model.safetensors")
    overrides = {"init": str(path), "backbone": name, "camera_weight": 0.0, "test_after_neck": False}
    model = create_tiny_trainer(dtype=torch.float32, **overrides).model
    np.testing.assert_allclose(model.embed(IMAGES), source.embed(IMAGES), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "name"), [("vgosl", DINOV3), ("baseline", RESNET)])
def test_onnx_export_gives_pytorch_vectors(method, name, tmp_path):
    model = create_untrained_model(method, name)
    exported = vgosl.load_model(vgosl.export_onnx(model, tmp_path / "model.onnx"))
    np.testing.assert_allclose(exported.embed(IMAGES), model.embed(IMAGES), atol=1e-4)


@pytest.mark.parametrize(
    ("method", "overrides", "message"),
    [
        *(
            (method, {}, f"{method} needs a transformer with one token grid")
            for method in ("vgosl", "spt", "dpm")
        ),
        ("baseline", {"depth": 3}, "depth=3 needs"),
        ("baseline", {"camera_weight": 1.0}, "camera_weight=1.0 needs"),
    ],
)
def test_configure_names_what_a_convolutional_backbone_lacks(method, overrides, message):
    with pytest.raises(ValueError, match=message):
        configure(method, backbone=RESNET, **overrides)


def test_token_members_of_a_convolutional_backbone_name_the_alternative():
    with pytest.raises(AttributeError, match="forward_features works with every backbone"):
        create_untrained_model("baseline", RESNET).backbone.embed_tokens(torch.zeros(1, 3, 128, 64))


def test_default_stride_skips_no_pixels():
    assert configure("baseline", profile="cpu", backbone="eva02_tiny_patch14_224").stride == 14
    assert configure("baseline", profile="paper", backbone="eva02_tiny_patch14_224").stride == 12


def test_google_repository_names_the_default_backbone():
    assert configure(backbone="google/vit-base-patch16-224").backbone == Config().backbone


@pytest.mark.parametrize(("output", "grid"), [("map", (8, 4)), ("pair", (8, 4)), ("feature", (1, 1))])
def test_user_module_gives_its_own_features(output, grid):
    module, images = Stripes(output).eval(), torch.randn(2, 3, 128, 64)
    backbone = create_untrained_model("vgosl-fast", module, normalisation="half").backbone.eval()
    maps = module.norm(module.stem(images))
    global_feature, local_features = backbone.forward_features(images)
    torch.testing.assert_close(global_feature, maps.mean((2, 3)) if output == "map" else maps.amax((2, 3)))
    torch.testing.assert_close(
        local_features, global_feature[:, None] if output == "feature" else maps.flatten(2).mT
    )
    assert backbone.grid == grid


@pytest.mark.parametrize(
    ("output", "overrides", "message"),
    [
        ("map", {}, "needs the normalization"),
        ("tokens", {"normalisation": "half"}, r"returned \[1, 8, 32\]"),
        ("map", {"normalisation": "half", "image_size": (8, 8)}, r"image_size=\(8, 8\)"),
    ],
)
def test_unusable_user_module_is_rejected(output, overrides, message):
    with pytest.raises(ValueError, match=message):
        create_untrained_model("baseline", Stripes(output), **overrides)


@pytest.mark.slow
def test_user_module_trains_and_loads_without_its_registration():
    module = Stripes()
    initial = deepcopy(module.state_dict())
    run = train_tiny_run(backbone=module, normalisation="imagenet", epochs=1)
    expected = run.load().embed(IMAGES)
    torch.testing.assert_close(module.state_dict(), initial, atol=0, rtol=0)

    user_modules.MODULES.clear()  # as in a new process
    with pytest.raises(ValueError, match="Create a Stripes"):
        vgosl.load_model(run.path)
    loaded = vgosl.load_model(run.path, backbone=Stripes())
    np.testing.assert_array_equal(loaded.embed(IMAGES), expected)
    assert loaded.config.backbone == run.config.backbone
    assert (
        train_tiny_run(init=run.path, backbone=Stripes(), epochs=1)
        .load()
        .backbone.std.equal(loaded.backbone.std)
    )


def test_run_key_follows_weights_attributes_and_code_of_user_module(monkeypatch):
    planner, module = Planner(), Stripes()
    request = make_tiny_request(normalisation="half")

    def compute_key(backbone):
        return planner.create_job(request | {"backbone": backbone}).key

    keys = [compute_key(module), compute_key(Stripes())]
    assert compute_key(deepcopy(module)) == keys[0]
    module.output = "pair"
    keys.append(compute_key(module))
    monkeypatch.setattr(Stripes, "forward", lambda self, images: self.stem(images))
    assert len({*keys, compute_key(module)}) == 4


@pytest.mark.parametrize(
    ("name", "exponents"),
    [
        (
            DINOV3,
            {"patch_embed.weight": 3, "blocks.0.block.norm1.weight": 2, "norm.weight": 1, "camera_embed": 0},
        ),
        (
            RESNET,
            {"network.conv1.weight": 5, "network.layer1.0.conv1.weight": 4, "network.layer4.0.conv1.weight": 1},
        ),
    ],
)
def test_layer_decay_scales_learning_rate_once_per_layer(name, exponents):
    trainer = create_tiny_trainer(backbone=name, camera_weight=float(name == DINOV3), layer_decay=0.5)
    scales = {x: group["scale"] for group in trainer.optimizers[0].param_groups for x in group["params"]}
    actual = {name: scales[trainer.model.backbone.get_parameter(name)] for name in exponents}
    assert actual == {name: 0.5**exponent for name, exponent in exponents.items()}
    assert scales[trainer.model.heads["whole"].neck.weight] == 1


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_freeze_epochs_fixes_pretrained_weights_until_they_end(optimizer):
    trainer = create_tiny_trainer(freeze_epochs=1, optimiser=optimizer, depth=2)
    initial = deepcopy(trainer.model)

    def list_changed_parameters():
        backbone = trainer.model.backbone
        return [
            name for name, x in backbone.named_parameters() if not x.equal(initial.backbone.get_parameter(name))
        ]

    while trainer.steps[trainer.global_step].epoch == 1:
        trainer.step()
    assert list_changed_parameters() == ["camera_embed"]
    assert trainer.model.weights_id != initial.weights_id
    trainer.step()
    assert {"cls_token", "blocks.1.mlp.fc1.weight"} <= set(list_changed_parameters())


@pytest.mark.parametrize("method", ["baseline", "vgosl-fast", "dpm"])
def test_label_smoothing_changes_the_identity_loss(method):
    plain, smoothed = (create_tiny_trainer(method, depth=2, label_smoothing=x).step()[0] for x in (0.0, 0.3))
    assert plain["identity"] != smoothed["identity"]
