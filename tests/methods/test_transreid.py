"""Third-party weights: released checkpoints against a naive forward pass, and local files as backbones."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

import vgosl
from vgosl.experiments.jobs import Planner
from vgosl.inference.evaluation import Evaluator
from vgosl.inference.leakage import encode_image_digests
from vgosl.training.trainer import create_initial_model

SHORT_RUN = {"profile": "demo", "epochs": 1, "max_steps": 2, "tests": ()}


def make_checkpoint(layout, patches, cameras=3, width=64, hidden=192, depth=6):
    "Return a random state dict with the authors' key names for `layout`."
    shapes = {"base.cls_token": (1, 1, width), "base.pos_embed": (1, 1 + patches, width)}
    shapes |= {"base.sie_embed": (cameras, 1, width)} if cameras else {}
    layers = {"base.patch_embed.proj": (width, 3, 16, 16), "base.norm": (width,), "base.fc": (1000, width)}
    blocks, heads = [f"base.blocks.{n}" for n in range(depth)], [""]
    if layout != "baseline":
        blocks, heads = [*blocks, "b1.0", "b2.0"], ["", "_1", "_2", "_3", "_4"]
        layers |= {"b1.1": (width,), "b2.1": (width,)}
    if layout == "vgosl":
        heads += ["_occ1", "_occ2"]
        layers |= {"part_gate.0": (width,), "part_gate.1": (width // 4, width), "part_gate.3": (1, width // 4)}
        layers["bottleneck_cat"], shapes["alpha_vis"] = (5 * width,), (1,)
    for block in blocks:
        layers |= {f"{block}.norm1": (width,), f"{block}.norm2": (width,)}
        layers |= {f"{block}.attn.qkv": (3 * width, width), f"{block}.attn.proj": (width, width)}
        layers |= {f"{block}.mlp.fc1": (hidden, width), f"{block}.mlp.fc2": (width, hidden)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    shapes |= {f"classifier{head}.weight": (7, width) for head in heads}
    generator = torch.Generator().manual_seed(0)
    state = {name: 0.1 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    state = {name: x + 1 if x.ndim == 1 and name.endswith("weight") else x for name, x in state.items()}
    for head in heads:
        state |= torch.nn.BatchNorm1d(width).state_dict(prefix=f"bottleneck{head}.")
        for name in ("running_mean", "running_var", "weight"):
            state[f"bottleneck{head}.{name}"] = 0.5 + torch.rand(width, generator=generator)
    return state


def compute_reference_feature(state, pixels, camera, stride, heads=2, shift=5, after_neck=False):
    "Compute the test feature of `pixels` directly from `state`."

    def apply_linear(name, x):
        return x @ state[f"{name}.weight"].T + state[f"{name}.bias"]

    def apply_norm(name, x, eps=1e-6):
        return F.layer_norm(x, x.shape[-1:], state[f"{name}.weight"], state[f"{name}.bias"], eps)

    def apply_neck(name, x):
        normalized = (x - state[f"{name}.running_mean"]) / (state[f"{name}.running_var"] + 1e-5).sqrt()
        return normalized * state[f"{name}.weight"] if after_neck else x

    def apply_block(name, x):
        q, k, v = (
            each.chunk(heads, 1)
            for each in apply_linear(f"{name}.attn.qkv", apply_norm(f"{name}.norm1", x)).chunk(3, 1)
        )
        mixed = [(q[h] @ k[h].T / q[h].shape[1] ** 0.5).softmax(1) @ v[h] for h in range(heads)]
        x = x + apply_linear(f"{name}.attn.proj", torch.cat(mixed, 1))
        return x + apply_linear(
            f"{name}.mlp.fc2", F.gelu(apply_linear(f"{name}.mlp.fc1", apply_norm(f"{name}.norm2", x)))
        )

    image = torch.tensor(pixels).permute(2, 0, 1) / 127.5 - 1
    patches = F.conv2d(
        image, state["base.patch_embed.proj.weight"], state["base.patch_embed.proj.bias"], stride
    )
    x = torch.cat([state["base.cls_token"][0], patches.flatten(1).T]) + state["base.pos_embed"][0]
    if "base.sie_embed" in state:
        x = x + 3 * state["base.sie_embed"][camera - 1]
    *trunk, last = (
        name.removesuffix(".norm1.bias") for name in state if name.endswith("norm1.bias") and "base" in name
    )
    for name in trunk:
        x = apply_block(name, x)
    if "b1.1.bias" not in state:
        return F.normalize(apply_norm("base.norm", apply_block(last, x))[0], dim=0)

    holistic = apply_norm("b1.1", apply_block("b1.0", x))[0]
    shifted = torch.cat([x[shift:], x[1:shift]])
    padded = torch.cat([shifted, shifted[-2:-1]]) if len(shifted) % 2 else shifted
    shuffled, length = torch.stack(padded.chunk(2), dim=1).flatten(0, 1), len(shifted) // 4
    parts = [
        apply_norm("b2.1", apply_block("b2.0", torch.cat([x[:1], part])))[0]
        for part in shuffled.split(length)[:4]
    ]
    if "alpha_vis" not in state:
        parts = [apply_neck(f"bottleneck_{k + 1}", part) / 4 for k, part in enumerate(parts)]
        return F.normalize(torch.cat([apply_neck("bottleneck", holistic), *parts]), dim=0)
    visibility = [
        apply_linear(
            "part_gate.3", apply_linear("part_gate.1", apply_norm("part_gate.0", x, 1e-5)).relu()
        ).sigmoid()
        for x in parts
    ]
    fused = holistic + state["alpha_vis"] * sum(w * x for w, x in zip(visibility, parts, strict=True)) / (
        sum(visibility) + 1e-6
    )
    return F.normalize(torch.cat([fused, *parts]), dim=0)


def embed_in_float32(model, images, cameras=None):
    with torch.no_grad():
        return model.embed_pixels(images, None if cameras is None else model.get_camera_indices(cameras))


def make_images(size=(256, 128)):
    return np.random.default_rng(0).integers(256, size=(2, *size, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("layout", "patches", "stride", "cameras", "prefix", "overrides"),
    [
        ("baseline", 128, 16, 0, "", {}),
        ("transreid", 210, 12, 3, "module.", {}),
        ("vgosl", 242, 11, 3, "", {}),
        ("transreid", 310, 12, 3, "", {"image_size": (384, 128)}),
        ("transreid", 25, 12, 3, "", {"image_size": (64, 64), "stride": 12}),
        ("vgosl", 15, 12, 3, "", {"image_size": (64, 40), "stride": 12}),
    ],
)
def test_load_model_matches_reference_forward_pass(
    tmp_path, layout, patches, stride, cameras, prefix, overrides
):
    state, images = (
        make_checkpoint(layout, patches, cameras),
        make_images(overrides.get("image_size", (256, 128))),
    )
    torch.save({prefix + name: x for name, x in state.items()}, path := tmp_path / "transformer_120.pth")
    model = vgosl.load_model(path, backbone="test_vit", **overrides)
    assert (model.name, model.config.stride, model.identities) == (layout, stride, 7)
    expected = torch.stack(
        [
            compute_reference_feature(state, image, camera, stride)
            for image, camera in zip(images, (3, 1), strict=True)
        ]
    )
    torch.testing.assert_close(embed_in_float32(model, images, [3, 1]), expected, atol=2e-5, rtol=0)

    vgosl.save_model(model, tmp_path / "converted.safetensors")
    assert torch.equal(
        embed_in_float32(vgosl.load_model(tmp_path / "converted.safetensors"), images),
        embed_in_float32(model, images),
    )


@pytest.mark.parametrize(
    ("overrides", "label", "reference"),
    [
        ({"views": 2}, "2/1", {"camera": 4}),
        ({"rearrange": 8}, 2, {"camera": 2, "shift": 8}),
        ({"test_after_neck": True}, 2, {"camera": 2, "after_neck": True}),
    ],
)
def test_unstored_setting_matches_reference_after_saving(tmp_path, overrides, label, reference):
    state, images = make_checkpoint("transreid", 25, cameras=6), make_images((64, 64))
    torch.save(state, path := tmp_path / "model.pth")
    model = vgosl.load_model(path, backbone="test_vit", image_size=(64, 64), stride=12, **overrides)
    vgosl.save_model(model, path := tmp_path / "converted.safetensors")
    actual = embed_in_float32(vgosl.load_model(path), images[:1], [label])[0]
    expected = compute_reference_feature(state, images[0], stride=12, **reference)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def test_camera_count_must_match_trained_on(tmp_path):
    torch.save(make_checkpoint("baseline", 128, cameras=8), path := tmp_path / "model.pth")
    arguments = {"backbone": "test_vit", "trained_on": "demo"}
    with pytest.raises(ValueError, match=r"has 8 cameras, .* has 4\..* views="):
        vgosl.load_model(path, **arguments)
    with pytest.raises(ValueError, match="views=3 must be a positive integer that divides the 8 rows"):
        vgosl.load_model(path, views=3, **arguments)
    assert vgosl.load_model(path, views=2, **arguments).cameras[-4:] == ("1", "2", "3", "4")


def test_load_model_names_missing_override(tmp_path):
    torch.save(make_checkpoint("vgosl", 310), path := tmp_path / "model.pth")
    overrides = {"backbone": "test_vit", "image_size": (384, 128)}
    for message, arguments in {
        "backbone=": {},
        "image_size=": {"backbone": "test_vit"},
        "at stride 16": overrides | {"stride": 16},
        "Did you mean 'stride'": overrides | {"strides": 12},
    }.items():
        with pytest.raises(ValueError, match=message):
            vgosl.load_model(path, **arguments)


@pytest.mark.slow
def test_trained_on_enables_cameras_and_leakage_check(tmp_path):
    torch.save(make_checkpoint("vgosl", 128, cameras=4), path := tmp_path / "model.pth")
    data, overrides = vgosl.load_dataset("demo"), {"backbone": "test_vit"}
    assert not Evaluator(vgosl.load_model(path, **overrides)).has_trained_cameras(data)
    model = vgosl.load_model(path, trained_on="demo", **overrides)
    assert Evaluator(model).has_trained_cameras(data) and model.training_digests == encode_image_digests(
        data.train.path
    )


@pytest.mark.slow
def test_load_model_rejects_missing_or_misshapen_tensor(tmp_path):
    state, path, overrides = make_checkpoint("vgosl", 128), tmp_path / "model.pth", {"backbone": "test_vit"}
    for key in (
        "base.pos_embed",
        "base.blocks.2.attn.qkv.bias",
        "b1.0.mlp.fc1.weight",
        "b2.1.bias",
        "alpha_vis",
    ):
        for invalid in ({name: x for name, x in state.items() if name != key}, state | {key: torch.ones(3)}):
            torch.save(invalid, path)
            with pytest.raises(ValueError, match=r"do not fit|no usable base\.pos_embed"):
                vgosl.load_model(path, **overrides)


@pytest.mark.slow
def test_standard_vit_loads_without_overrides_and_fine_tunes(tmp_path):
    state = make_checkpoint("transreid", 128, width=192, hidden=768, depth=12)
    torch.save(state, path := tmp_path / "tiny.pth")
    model, images = vgosl.load_model(path), make_images()
    torch.testing.assert_close(
        embed_in_float32(model, images, [2, 2])[0],
        compute_reference_feature(state, images[0], 2, 16, 3),
        atol=1e-4,
        rtol=0,
    )

    initial = create_initial_model(
        Planner().create_job(SHORT_RUN | {"init": path, "test_after_neck": False}).config,
        identities=3,
        cameras=[],
    )
    torch.testing.assert_close(
        embed_in_float32(initial, images), embed_in_float32(model, images), atol=1e-4, rtol=0
    )
    run = vgosl.train("vgosl", init=path, image_size=(64, 32), **SHORT_RUN)
    assert run.load().embed(images).shape == (2, 5 * 192)


@pytest.mark.slow
def test_backbone_weights_are_keyed_by_content_and_not_needed_after_training(tmp_path):
    vit = timm.create_model("test_vit", img_size=(128, 64), num_classes=0).eval()
    (directory := tmp_path / "private-directory").mkdir()
    teacher = {f"backbone.{name}": x for name, x in vit.state_dict().items()}
    student = {f"module.{name}": torch.zeros_like(x) for name, x in teacher.items()}
    torch.save({"student": student, "teacher": teacher}, path := directory / "dino.pth")
    save_file(vit.state_dict(), other_path := tmp_path / "same.safetensors")
    arguments = SHORT_RUN | {
        "method": "baseline",
        "backbone": "test_vit",
        "normalisation": "imagenet",
        "test_after_neck": False,
    }

    def plan_job(file, **extra):
        return Planner().create_job(arguments | {"backbone_weights": file} | extra)

    images = make_images((128, 64))
    normalized = (torch.tensor(images) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    initial = create_initial_model(plan_job(path).config, identities=3, cameras=[]).eval()
    torch.testing.assert_close(
        embed_in_float32(initial, images), F.normalize(vit(normalized.permute(0, 3, 1, 2))).detach()
    )

    assert plan_job(path).key == plan_job(other_path).key != plan_job(path, normalisation="half").key
    assert plan_job(path, method="spt").prerequisites["selector"].config.backbone_weights == str(path)
    save_file(vit.state_dict() | {"cls_token": torch.ones(1, 1, 64)}, other_path)
    assert plan_job(path).key != plan_job(other_path).key

    run = vgosl.train(backbone_weights=path, **arguments)
    vectors = run.load().embed(images)
    shutil.rmtree(directory)
    assert np.array_equal(vgosl.load_model(run.path).embed(images), vectors)
    assert json.loads((run.path / "run.json").read_text())["config"]["backbone_weights"] == "dino.pth"
    assert not [file for file in run.path.rglob("*.*") if b"private-directory" in file.read_bytes()]
    tuned = vgosl.train("baseline", init=run.path, **SHORT_RUN).load()
    assert torch.equal(tuned.backbone.std, initial.backbone.std)


def test_calibration_of_init_weights_does_not_change_run_key(tmp_path):
    model, keys = vgosl.create_model(profile="demo", backbone="test_vit", pretrained=False), set()
    for calibration in (None, {"threshold": 1}):
        model.calibration = calibration
        vgosl.save_model(model, tmp_path / "model.pt")
        keys.add(Planner().create_job(SHORT_RUN | {"init": tmp_path / "model.pt"}).key)
    assert len(keys) == 1
