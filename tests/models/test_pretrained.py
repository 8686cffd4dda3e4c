"""Reading pretrained weights, and rejecting files that do not fit."""

import numpy as np
import pytest
import timm
import torch

from vgosl.config import Config
from vgosl.models.pretrained import (
    PAPER_BACKBONE,
    create_network,
    infer_vit_name,
    load_network,
    read_state_dict,
    validate_initial_weights,
)


@pytest.fixture
def jax_file(tmp_path):
    "Random weights for timm's `test_vit`, in Google's layout."
    shapes = {"cls": (1, 1, 64), "embedding/kernel": (16, 16, 3, 64), "embedding/bias": (64,)}
    shapes["Transformer/posembed_input/pos_embedding"] = (1, 101, 64)
    layers = {"encoder_norm": ("scale", (64,), (64,))}
    for block in (f"encoderblock_{n}/" for n in range(6)):
        attention = f"{block}MultiHeadDotProductAttention_1/"
        layers |= {f"{block}LayerNorm_{n}": ("scale", (64,), (64,)) for n in (0, 2)}
        layers |= {attention + name: ("kernel", (64, 2, 32), (2, 32)) for name in ("key", "query", "value")}
        layers[f"{attention}out"] = ("kernel", (2, 32, 64), (64,))
        layers[f"{block}MlpBlock_3/Dense_0"] = ("kernel", (64, 192), (192,))
        layers[f"{block}MlpBlock_3/Dense_1"] = ("kernel", (192, 64), (64,))
    for layer, (kind, weight, bias) in layers.items():
        shapes |= {f"Transformer/{layer}/{kind}": weight, f"Transformer/{layer}/bias": bias}
    np.savez(tmp_path / "vit.npz", **{name: torch.randn(shape).numpy() for name, shape in shapes.items()})
    return tmp_path / "vit.npz"


def test_read_state_dict_matches_timm_on_jax_layout(jax_file):
    vit = timm.create_model("test_vit", num_classes=0)
    vit.load_pretrained(str(jax_file))
    torch.testing.assert_close(read_state_dict(jax_file), dict(vit.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("zipped", [False, True])
def test_read_state_dict_rejects_corrupt_files(zipped, jax_file):
    path, state = jax_file.with_suffix(".pth"), load_network("test_vit", pretrained=False).state_dict()
    torch.save(state, path, _use_new_zipfile_serialization=zipped)
    try:
        assert read_state_dict(path).keys() == state.keys()
    except ValueError as error:
        assert not zipped and "before 1.6" in str(error)
    for file in (path, jax_file):
        for content in (file.read_bytes()[:-500], b"", b"<!DOCTYPE html>Quota exceeded", b"hello"):
            (corrupt := file.with_stem("corrupt")).write_bytes(content)
            with pytest.raises(ValueError, match="not a weights file"):
                read_state_dict(corrupt)


@pytest.mark.parametrize("name", ["vit", "test_vit.no_such_tag"])
def test_load_network_rejects_unknown_names(name):
    with pytest.raises(ValueError, match="Unknown backbone"):
        load_network(name, pretrained=False)


def test_create_network_names_mismatched_tensors(tmp_path):
    state = load_network("test_vit", pretrained=False).state_dict()
    config = Config(backbone="test_vit", backbone_weights=tmp_path / "vit.pth", normalisation="imagenet")
    for message, tensors in {
        r"Missing: norm\.bias": {name: x for name, x in state.items() if name != "norm.bias"},
        r"norm\.bias is \[1\], not \[64\]": state | {"norm.bias": torch.ones(1)},
        r"Unexpected: blocks\.0\.ls1": state | {"blocks.0.ls1.gamma": torch.ones(64)},
        "vit_small_patch16_224": state | {"patch_embed.proj.weight": torch.ones(384, 3, 16, 16)},
        "holds no weights of this backbone": {"conv1.weight": torch.ones(1)},
    }.items():
        torch.save(tensors, tmp_path / "vit.pth")
        with pytest.raises(ValueError, match=message):
            create_network(config, pretrained=True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"backbone_weights": "vit.pth"}, "needs the normalization"),
        ({"backbone_weights": "vit.pth", "pretrained": False}, "cannot be combined"),
        ({"normalisation": [[0.5, 0.5, 0.5], [1, 1, 0]]}, "no std"),
    ],
)
def test_validate_initial_weights_rejects_ambiguous_configs(overrides, message):
    with pytest.raises(ValueError, match=message):
        validate_initial_weights(Config(**overrides))


def load_backbone_file(path, state, backbone="test_vit"):
    torch.save(state, path)
    return create_network(
        Config(backbone=backbone, backbone_weights=path, normalisation="half"), pretrained=True
    )


def convert_to_transformers_names(state):
    "Return the tensors of a timm ViT under the names of `ViTForImageClassification`."
    tensors = {"vit.embeddings.cls_token": state["cls_token"], "classifier.bias": torch.ones(3)}
    tensors["vit.embeddings.position_embeddings"] = state["pos_embed"]
    layers = {"norm1": "layernorm_before", "norm2": "layernorm_after", "attn.proj": "attention.output.dense"}
    layers |= {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
    for kind in ("weight", "bias"):
        tensors[f"vit.embeddings.patch_embeddings.projection.{kind}"] = state[f"patch_embed.proj.{kind}"]
        tensors[f"vit.layernorm.{kind}"] = state[f"norm.{kind}"]
        for block in range(6):
            prefix = f"vit.encoder.layer.{block}"
            tensors |= {
                f"{prefix}.{new}.{kind}": state[f"blocks.{block}.{old}.{kind}"] for old, new in layers.items()
            }
            chunks = zip(
                ("query", "key", "value"), state[f"blocks.{block}.attn.qkv.{kind}"].chunk(3), strict=True
            )
            tensors |= {f"{prefix}.attention.attention.{name}.{kind}": x.clone() for name, x in chunks}
    return dict(sorted(tensors.items()))


def test_transformers_names_load(tmp_path):
    state = {name: torch.randn_like(x) for name, x in load_network("test_vit", False).state_dict().items()}
    vit = load_backbone_file(tmp_path / "pytorch_model.bin", convert_to_transformers_names(state))
    torch.testing.assert_close(dict(vit.state_dict()), state, rtol=0, atol=0)


def test_training_checkpoint_with_numpy_values_loads(tmp_path):
    state = load_network("test_vit", False).state_dict()
    optimizer = {"param_groups": [{"lr": np.float64(0.1), "schedule": np.arange(3.0), "step": np.int64(2)}]}
    vit = load_backbone_file(tmp_path / "checkpoint.pth", {"teacher": state, "optimizer": optimizer})
    torch.testing.assert_close(vit.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("patch_embed.conv.0.weight", "convolutional stem"),
        ("part_token1", "part tokens"),
        ("dist_token", "dist_token"),
    ],
)
def test_unsupported_layer_is_named(name, message, tmp_path):
    state = load_network("test_vit", False).state_dict() | {"pos_embed": torch.ones(1, 102, 64)}
    with pytest.raises(ValueError, match=message):
        load_backbone_file(tmp_path / "vit.pth", state | {name: torch.ones(1, 1, 64)})


def test_distilled_deit_file_is_recognized_and_loads(tmp_path):
    state = timm.create_model("deit_tiny_distilled_patch16_224").state_dict()
    vit = load_backbone_file(tmp_path / "deit.pth", {"model": state}, infer_vit_name(state))
    assert vit.dist_token.equal(state["dist_token"])


def test_resnet_file_loads_without_its_classifier(tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    stored = {f"module.{name}": x for name, x in reversed(state.items())}
    resnet = load_backbone_file(tmp_path / "resnet.pth", stored, "test_resnet")
    torch.testing.assert_close(
        dict(resnet.state_dict()), {name: x for name, x in state.items() if name[:3] != "fc."}
    )


@pytest.mark.parametrize("name", ["test_vit.r160_in1k", PAPER_BACKBONE])
@pytest.mark.parametrize("fault", ["interrupted", "corrupt"])
def test_failed_download_gives_one_line_with_backbone_and_remedy(name, fault, tmp_path, monkeypatch):
    def download_file(*args, **keywords):
        if fault == "interrupted":
            raise type("RemoteProtocolError", (Exception,), {})(
                "peer closed connection\nwithout sending complete message body"
            )
        (tmp_path / "model.safetensors").write_bytes(b"\x10" + bytes(7) + b"{truncated")
        return str(tmp_path / "model.safetensors")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", download_file)
    with (
        torch.device("meta"),
        pytest.raises(OSError, match=f"{name}.*delete .*models--.*backbone_weights=") as error,
    ):
        load_network(name, pretrained=True)
    assert "\n" not in str(error.value)
