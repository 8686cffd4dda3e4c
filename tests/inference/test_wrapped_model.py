"""`wrap_model` on modules and ONNX files, and the calls that accept its result."""

import json

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms as T

import vgosl
from vgosl.errors import CorruptFileError
from vgosl.inference.model_io import hash_model

SIZE = (32, 16)
TINY = {"backbone": "test_vit", "pretrained": False, "epochs": 1, "max_steps": 2}


def create_module(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 8, SIZE), nn.BatchNorm2d(8), nn.Dropout())  # [B, 8, 1, 1]


def write_onnx(path, shape="batch, 3, 32, 16", dtype="float", seed=0, **options):
    "Write the convolution of `create_module(seed)`, without PyTorch's slow exporter."
    proto = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20]>
        network ({dtype}[{shape}] input) => (float[?, 8, 1, 1] output)
        {{ floats = Cast <to = 1> (input) output = Conv (floats, weight, bias) }}""")
    for name, tensor in create_module(seed)[0].state_dict().items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
    onnx.save(proto, path, **options)
    return path


def embed_with_torchvision(module, paths, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    transform = T.Compose([T.Resize(SIZE), T.ToTensor(), T.Normalize(mean, std)])
    features = module.eval()(torch.stack([transform(Image.open(path)) for path in paths])).detach().flatten(1)
    return (features / features.norm(dim=1, keepdim=True)).numpy()


@pytest.fixture(scope="module")
def paths():
    return list(vgosl.load_dataset("demo").query.path[:7])


@pytest.mark.parametrize(
    ("normalisation", "statistics"),
    [("imagenet", ()), ("half", (0.5, 0.5)), ([[0, 0, 0], [1 / 255] * 3], (0, 1 / 255))],
)
def test_wrapped_module_matches_torchvision_preprocessing(paths, normalisation, statistics):
    vectors = vgosl.wrap_model(create_module(), SIZE, normalisation).embed(paths)
    assert np.allclose(vectors, embed_with_torchvision(create_module(), paths, *statistics), atol=1e-5)


def test_wrapped_module_is_independent_of_its_source(paths):
    model = vgosl.wrap_model(module := create_module(), SIZE)
    before = model.embed(paths)
    nn.init.zeros_(module[0].weight)
    assert module.training and np.array_equal(model.embed(paths), before)


@pytest.mark.parametrize(
    ("batch_size", "dtype"), [("batch", "float"), (1, "float"), (4, "float"), ("batch", "float16")]
)
def test_wrapped_onnx_file_matches_its_module(paths, tmp_path, batch_size, dtype):
    model = vgosl.wrap_model(write_onnx(tmp_path / "other.onnx", f"{batch_size}, 3, 32, 16", dtype))
    assert np.allclose(model.embed(paths), embed_with_torchvision(create_module()[0], paths), atol=2e-3)
    assert model.embed([]).shape == (0, 8)


def test_hash_depends_on_weights_and_normalization():
    models = [(0, "imagenet"), (0, "imagenet"), (1, "imagenet"), (0, "half")]
    first, *others = (hash_model(vgosl.wrap_model(create_module(seed), SIZE, name)) for seed, name in models)
    assert [first == other for other in others] == [True, False, False]


def test_hash_covers_external_onnx_data(tmp_path):
    hashes = set()
    for seed in (0, 1):
        (directory := tmp_path / str(seed)).mkdir()
        options = {"save_as_external_data": True, "location": "weights.data", "size_threshold": 0}
        hashes.add(hash_model(vgosl.wrap_model(write_onnx(directory / "other.onnx", seed=seed, **options))))
    assert len(hashes) == 2


def test_gallery_reopens_only_with_the_same_wrapped_model(paths, tmp_path):
    vgosl.Gallery(vgosl.wrap_model(create_module(), SIZE)).add(paths, list("abcdefg")).save(
        tmp_path / "gallery"
    )
    gallery = vgosl.Gallery.open(vgosl.wrap_model(create_module(), SIZE), tmp_path / "gallery")
    assert len(gallery) == 7
    with pytest.raises(ValueError, match="model"):
        vgosl.Gallery.open(vgosl.wrap_model(create_module(seed=1), SIZE), tmp_path / "gallery")


def test_calibration_gives_a_wrapped_model_decisions(paths):
    model = vgosl.wrap_model(create_module(), SIZE)
    vgosl.calibrate(model, "demo", false_match_rate=0.02)
    model.calibration = json.loads(json.dumps(model.calibration))
    assert vgosl.compare(model, paths[0], paths[0]).same_person


@pytest.mark.slow
@pytest.mark.parametrize("has_trained_row", [True, False])
def test_table_scores_a_wrapped_model_and_claims_no_recipe(has_trained_row, tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_REPORTS", str(tmp_path))
    model = vgosl.wrap_model(create_module(), SIZE)
    rows = {"Other": model} | ({"Baseline": {"method": "baseline"}} if has_trained_row else {})
    result = vgosl.table(rows, "demo", benchmark="occluded_duke", published="table4", **TINY)
    directory = result.save("mine", style="paper")
    line = pd.read_csv(directory / "mine.csv").set_index("row").loc["Other"]
    assert line.mAP == pytest.approx(100 * vgosl.score(model, line.test).mAP, abs=1e-4)
    assert line[["dataset", "backbone", "epochs", "seeds", "departures"]].isna().all()
    assert "not recorded here: Other." in result.document.caption and "unknown" not in result.document.caption
    assert json.loads((directory / "mine.json").read_text())["runs"][0]["config"] == {"method": "Sequential"}
    if has_trained_row:
        scores = result.frame[result.frame.status == "run"].set_index("row")
        assert scores.mAP_gain["Baseline"] == pytest.approx(scores.mAP["Baseline"] - line.mAP, abs=0.01)


class TwoOutputs(nn.Module):
    def forward(self, images):
        return images.mean((2, 3)), images


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("osnet.pth", {}, TypeError, "not 'osnet.pth'"),
        ({}, {}, TypeError, "not a dict"),
        ("missing.onnx", {}, FileNotFoundError, "missing.onnx"),
        (TwoOutputs(), {}, ValueError, "not tuple"),
        (nn.Identity(), {}, ValueError, r"not \[2, 3, 256, 128\]"),
        (nn.Flatten(), {"image_size": 256}, ValueError, "image_size=256"),
        (nn.Flatten(), {"normalisation": None}, ValueError, "normalisation=None"),
        (nn.Flatten(), {"normalisation": ((0, 0, 0), (0, 1, 1))}, ValueError, "no std of 0"),
    ],
)
def test_wrap_model_rejects_invalid_argument(source, options, error, message):
    with pytest.raises(error, match=message):
        vgosl.wrap_model(source, **options)


def test_wrap_model_rejects_a_vgosl_model():
    with pytest.raises(TypeError, match="already"):
        vgosl.wrap_model(vgosl.wrap_model(create_module(), SIZE))


def test_wrap_model_rejects_image_size_that_contradicts_the_file(tmp_path):
    with pytest.raises(ValueError, match=r"image_size=\(256, 128\).*\(32, 16\)"):
        vgosl.wrap_model(write_onnx(tmp_path / "other.onnx"), (256, 128))


def test_wrap_model_rejects_integer_input(tmp_path):
    with pytest.raises(ValueError, match=r"one float input.*uint8"):
        vgosl.wrap_model(write_onnx(tmp_path / "other.onnx", dtype="uint8"))


def test_wrap_model_rejects_corrupt_file(tmp_path):
    (path := tmp_path / "other.onnx").write_text("not a model")
    with pytest.raises(CorruptFileError):
        vgosl.wrap_model(path)


def test_save_model_rejects_a_wrapped_model(tmp_path):
    with pytest.raises(TypeError, match="no file format"):
        vgosl.save_model(vgosl.wrap_model(create_module(), SIZE), tmp_path / "model.safetensors")
