"""Incomplete, foreign and corrupt weights files."""

import pytest
import torch
from safetensors.torch import save_file

import vgosl
from vgosl.inference.model_io import _SkipRandomInit, hash_model, read_weights
from vgosl.serialization import write_tensors

KEY = "backbone.blocks.1.mlp.fc1.weight"


@pytest.fixture(scope="module")
def model():
    return vgosl.create_model(identities=10, cameras=3, backbone="test_vit", pretrained=False, depth=2)


@pytest.fixture
def path(model, tmp_path):
    vgosl.save_model(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_skip_random_init_affects_only_parameters():
    with _SkipRandomInit():
        layer, noise = torch.nn.Linear(3, 3), torch.empty(3).normal_()
    assert not layer.weight.any() and layer.weight.requires_grad and noise.all()


@pytest.mark.parametrize("replacement", [{}, {KEY: torch.zeros(3, 3)}], ids=["missing", "misshapen"])
def test_load_model_names_invalid_tensor(path, replacement):
    tensors, header = read_weights(path)
    del header["checksum"], tensors[KEY]
    write_tensors(path, "weights", tensors | replacement, header)
    with pytest.raises(ValueError, match=KEY):
        vgosl.load_model(path)


def test_load_model_rejects_file_without_header(model, path):
    save_file(model.state_dict(), path)
    with pytest.raises(ValueError, match="not a vgosl weights file"):
        vgosl.load_model(path)


def test_load_model_rejects_overrides_for_own_file(path):
    with pytest.raises(ValueError, match="its own config"):
        vgosl.load_model(path, stride=12)


def test_save_model_replaces_truncated_file(model, path):
    path.write_bytes(path.read_bytes()[:-100])
    vgosl.save_model(model, path)
    assert hash_model(vgosl.load_model(path)) == hash_model(model)
