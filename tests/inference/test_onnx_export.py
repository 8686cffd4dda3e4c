"""ONNX export of every kind of method, in both precisions, and the use of the file as a model."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional as TF

import vgosl
from vgosl.data.cache import hash_split
from vgosl.errors import CorruptFileError, FormatVersionError
from vgosl.inference.leakage import encode_image_digests
from vgosl.inference.model_io import hash_model
from vgosl.methods.baseline import Baseline
from vgosl.methods.registry import BUILT_IN, find_method

pytestmark = pytest.mark.slow

# One method per implementation of `features`: the others differ only in training
METHODS = list({find_method(name).features: name for name in reversed(BUILT_IN)}.values())
SMALL = {"profile": "demo", "backbone": "test_vit", "pretrained": False, "precision": "float32", "cameras": 4}


def create_small_model(method):
    "Keep two of the six blocks where possible, because export time grows with the block count."
    torch.manual_seed(0)
    model = vgosl.create_model(method, **SMALL)
    if method in ("baseline", "vgosl", MismatchedExport):
        del model.backbone.blocks[2:]
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)  # no layer stays at zero
    return model


@pytest.mark.parametrize("int8", [False, True], ids=["float32", "int8"])
@pytest.mark.parametrize("method", METHODS)
def test_export_onnx_gives_pytorch_vectors(method, int8, tmp_path, capfd, recwarn):
    model, data = create_small_model(method), vgosl.load_dataset("demo")
    model.trained_on, model.training_digests = (hash_split(data.train),), encode_image_digests(data.train.path)
    model.calibration, model_hash = {"threshold": 0.5}, hash_model(model)
    capfd.readouterr()
    exported = vgosl.load_model(path := vgosl.export_onnx(model, tmp_path / "model.onnx", int8=int8))
    assert capfd.readouterr() == ("", "")
    assert not [
        str(each.message) for each in recwarn if each.category is not ResourceWarning
    ]  # from other tests
    assert b"site-packages" not in path.read_bytes() and b"onnx_export.py" not in path.read_bytes()
    assert hash_model(model) == model_hash and model.training
    if not int8:  # OpenCV 4 evaluates these operators for a batch of one
        assert not {node.op_type for node in onnx.load(path).graph.node} & {"Shape", "Squeeze", "Unsqueeze"}
    for name in ("metric", "calibration", "training_digests", "has_camera_embedding"):
        assert getattr(exported, name) == getattr(model, name)
    assert (hash_model(exported) == model_hash) != int8

    paths = data.query.path[:14]
    for cameras in (None, [1, 2, 3, 4, 12, None, 1] * 2):
        vectors, expected = (np.asarray(each.embed(paths, cameras)) for each in (exported, model))
        assert np.linalg.norm(vectors - expected, axis=1).max() < (0.03 if int8 else 1e-5)
        for size in (1, 2):
            batch = exported.embed(paths[:size], cameras and cameras[:size])
            assert np.allclose(batch, vectors[:size], atol=0 if int8 else 1e-6, rtol=0)
    assert exported.embed([]).shape == (0, vectors.shape[1])

    subset = replace(data, query=data.query[:30], gallery=data.gallery[:90])
    scores, expected_scores = (vgosl.score(each, subset) for each in (exported, model))
    assert scores.mAP == pytest.approx(expected_scores.mAP, abs=0.01 if int8 else 1e-3)
    assert (scores.without_cameras is not None) == model.has_camera_embedding
    assert len(vgosl.Gallery(exported).add(exported.embed(paths), labels=list("abcdefghijklmn"))) == 14


@pytest.fixture(scope="module")
def int8_file(tmp_path_factory):
    return vgosl.export_onnx(
        create_small_model("baseline"), tmp_path_factory.mktemp("onnx") / "model.onnx", int8=True
    )


def test_camera_input_is_optional_in_plain_onnxruntime(int8_file):
    session = onnxruntime.InferenceSession(int8_file)
    assert [value.name for value in session.get_inputs()] == ["images"]
    images = np.random.default_rng(0).integers(256, size=(3, 128, 64, 3), dtype=np.uint8)
    default = session.run(None, {"images": images})[0]
    unknown, mixed, uniform = (
        session.run(None, {"images": images, "camera_indices": np.array(indices)})[0]
        for indices in ([-1, 5, -3], [2, -1, 2], [2])
    )
    assert np.array_equal(default, unknown) and np.array_equal(default[1], mixed[1])
    assert np.array_equal(mixed[::2], uniform[::2]) and not np.allclose(uniform, default, atol=0.01)


def test_onnx_model_rejects_unknown_camera_labels(int8_file):
    with pytest.raises(ValueError, match=r"cam1.*1, 2, 3, 4"):
        vgosl.load_model(int8_file).embed(np.zeros((128, 64, 3), np.uint8), "cam1")


def test_threaded_int8_passes_each_camera(int8_file, monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(3, 128, 64, 3), dtype=np.uint8)
    expected = vgosl.load_model(int8_file).embed(images, [1, 2, 3])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert np.allclose(vgosl.load_model(int8_file).embed(images, [1, 2, 3]), expected, atol=1e-6)


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind, which emulates a CPU without VNNI")
def test_quantize_weight_does_not_overflow_without_vnni(tmp_path):
    "Multiply the largest inputs by the largest weights. Full-range weights show that this CPU would overflow."
    from vgosl.inference.quantization import quantize_weight

    graph = """<ir_version: 10, opset_import: ["": 20]> product (uint8[4, 64] x) => (int32[4, 32] y)
        { y = MatMulInteger (x, weight) }"""
    safe = quantize_weight(np.random.default_rng(0).normal(size=(64, 32)) ** 3)[0]
    for name, weight in {"safe": safe, "full": np.full((64, 32), 127, np.int8)}.items():
        model = onnx.parser.parse_model(graph)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
        onnx.save(model, tmp_path / f"{name}.onnx")
    script = """
import numpy as np, onnxruntime
for name in ("safe", "full"):
    (y,) = onnxruntime.InferenceSession(f"{name}.onnx").run(None, {"x": np.full((4, 64), 255, np.uint8)})
    np.save(name, y[0])
"""
    command = ["valgrind", "--quiet", "--tool=none", sys.executable, "-c", script]
    subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, check=True)
    if np.load(tmp_path / "full.npy")[0] == 255 * 127 * 64:
        pytest.skip("this CPU does not overflow, even under valgrind")
    assert np.array_equal(np.load(tmp_path / "safe.npy"), 255 * safe.sum(0))


def test_save_model_writes_calibration_into_onnx_file(int8_file, tmp_path):
    model = vgosl.load_model(int8_file)
    model.calibration = {"threshold": 0.25}
    vgosl.save_model(model, tmp_path / "calibrated.onnx")
    reloaded = vgosl.load_model(tmp_path / "calibrated.onnx")
    assert (reloaded.calibration, hash_model(reloaded)) == (model.calibration, hash_model(model))


@pytest.mark.parametrize(
    ("metadata", "error", "message"),
    [({}, ValueError, "not written by vgosl"), ({"vgosl.format": "4"}, FormatVersionError, "Upgrade vgosl")],
)
def test_load_model_rejects_foreign_or_newer_onnx_file(int8_file, tmp_path, metadata, error, message):
    onnx.helper.set_model_props(proto := onnx.load(int8_file), metadata)
    onnx.save(proto, tmp_path / "other.onnx")
    with pytest.raises(error, match=message):
        vgosl.load_model(tmp_path / "other.onnx")


def test_load_model_rejects_truncated_onnx_file(int8_file, tmp_path):
    (path := tmp_path / "other.onnx").write_bytes(int8_file.read_bytes()[:5000])
    with pytest.raises(CorruptFileError):
        vgosl.load_model(path)


@pytest.mark.parametrize(
    ("target", "mean", "std", "int8"),
    [("boxmot", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), False), ("ultralytics", 0, 1, True)],
)
def test_target_file_takes_the_input_of_its_tracker(target, mean, std, int8, tmp_path):
    model, paths = create_small_model("baseline"), vgosl.load_dataset("demo").query.path[:3]
    path = vgosl.export_onnx(model, tmp_path / "model.onnx", int8, target=target)
    session = onnxruntime.InferenceSession(path)
    assert [value.shape[1:] for value in session.get_inputs()] == [[3, 128, 64]]
    assert not session.get_overridable_initializers()
    images = torch.stack([TF.normalize(TF.to_tensor(Image.open(each)), mean, std) for each in paths])
    exported = vgosl.load_model(path)
    assert not exported.has_camera_embedding
    for vectors in (session.run(None, {"images": images.numpy()})[0], exported.embed(paths)):
        assert np.linalg.norm(vectors - model.embed(paths), axis=1).max() < (0.03 if int8 else 1e-5)


@pytest.mark.parametrize(
    ("method", "target", "message"),
    [("baseline", "boxmott", "Did you mean 'boxmot'"), ("dpm", "boxmot", "metric is masked_cosine")],
)
def test_export_onnx_rejects_unusable_target(method, target, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        vgosl.export_onnx(create_small_model(method), tmp_path / "model.onnx", target=target)


class MismatchedExport(Baseline):
    "A method whose exported graph differs from its eager forward pass."

    def features(self, images, cameras=None):
        return super().features(images) * (-1 if torch.compiler.is_exporting() else 1)


def test_failed_verification_keeps_existing_file(tmp_path):
    (path := tmp_path / "model.onnx").write_text("previous content")
    with pytest.raises(RuntimeError, match="not written"):
        vgosl.export_onnx(create_small_model(MismatchedExport), path, int8=True)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "previous content"
