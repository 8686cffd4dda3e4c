"""Exported files and the adapter inside the real third-party packages. A test is skipped without its package."""

import numpy as np
import pytest
import torch
from PIL import Image

import vgosl

pytestmark = pytest.mark.slow

BOXES = np.array([[20 + 100 * index, 30, 84 + 100 * index, 158] for index in range(3)], np.float32)


@pytest.fixture(autouse=True)
def disable_ultralytics_network(monkeypatch, tmp_path):
    for name, value in {"OFFLINE": "1", "AUTOINSTALL": "false", "CONFIG_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"YOLO_{name}", value)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    small = {"backbone": "test_vit", "pretrained": False, "precision": "float32", "depth": 2}
    return vgosl.create_model("vgosl-fast", profile="demo", cameras=4, **small)


@pytest.fixture(scope="module")
def paths():
    return list(vgosl.load_dataset("demo").gallery.drop_duplicates("identity").path[:3])


def make_frame(paths):
    "Return a BGR frame with the images at `paths` in `BOXES`."
    frame = Image.new("RGB", (320, 200))
    for path, box in zip(paths, BOXES, strict=True):
        frame.paste(Image.open(path), (int(box[0]), int(box[1])))
    return np.asarray(frame)[..., ::-1].copy()


def assert_ids_follow_appearance(update, paths):
    "Two people swap boxes between frames, which only appearance can follow. `update` returns a tracker's rows."
    for _ in range(3):
        before = update(make_frame(paths))
    after = update(make_frame(paths[::-1]))
    before, after = (tracks[tracks[:, -1].argsort(), 4].tolist() for tracks in (before, after))
    assert len(before) == 3 and after == before[::-1]


def test_opencv_runs_the_default_file(model, paths, tmp_path):
    cv2 = pytest.importorskip("cv2")
    network = cv2.dnn.readNetFromONNX(vgosl.export_onnx(model, tmp_path / "model.onnx"))
    for count in (1, 3, 2):
        network.setInput(np.stack([cv2.imread(path)[..., ::-1] for path in paths[:count]]), "images")
        assert np.allclose(network.forward(), model.embed(paths[:count]), atol=1e-5)


def test_boxmot_runs_its_target_file(model, paths, tmp_path):
    runtime = pytest.importorskip("boxmot.reid.core")
    path = vgosl.export_onnx(model, tmp_path / "model.onnx", target="boxmot")
    vectors = runtime.ReID(path).model.get_features(BOXES, make_frame(paths))
    assert np.allclose(vectors, model.embed(paths), atol=1e-5)

    from boxmot import BotSort

    tracker = BotSort(reid_weights=path)
    assert len(tracker.update(np.c_[BOXES, [[0.9, 0]] * 3], make_frame(paths))) == 3


def test_boxmot_tracks_with_the_adapter(model, paths):
    boxmot = pytest.importorskip("boxmot")
    options = {"proximity_thresh": 1.0, "appearance_thresh": 1e-3, "fuse_first_associate": True}
    tracker = boxmot.BotSort(reid_model=vgosl.TrackerAdapter(model), use_cmc=False, **options)
    detections = np.c_[BOXES, [[0.9, 0]] * 3]
    assert_ids_follow_appearance(lambda frame: tracker.update(detections, frame), paths)
    assert len(tracker.update(np.r_[detections, [[400, 0, 450, 90, 0.9, 0]]], make_frame(paths))) == 3


def test_ultralytics_runs_its_target_file(model, paths, tmp_path):
    reid = pytest.importorskip("ultralytics.trackers.utils.reid")  # 8.4.277 has no external encoder
    encoder = reid.ReID(str(vgosl.export_onnx(model, tmp_path / "model.onnx", target="ultralytics")))
    sizes = (BOXES[:, 2:] - BOXES[:, :2] - 10 + 1e-2) / 1.02  # it pads each box, here to just over `BOXES`
    centers = (BOXES[:, 2:] + BOXES[:, :2]) / 2 + 0.1
    assert np.allclose(encoder(make_frame(paths), np.c_[centers, sizes]), model.embed(paths), atol=1e-5)


def test_ultralytics_tracks_with_the_adapter(model, paths):
    pytest.importorskip("ultralytics")
    from ultralytics.engine.results import Boxes
    from ultralytics.trackers import BOTSORT
    from ultralytics.utils import ROOT, YAML, IterableSimpleNamespace

    options = {"with_reid": True, "proximity_thresh": 0.0, "appearance_thresh": 0.999, "gmc_method": "none"}
    tracker = BOTSORT(IterableSimpleNamespace(**YAML.load(ROOT / "cfg/trackers/botsort.yaml") | options))
    adapter, boxes = vgosl.TrackerAdapter(model), Boxes(np.c_[BOXES, [[0.9, 0]] * 3], (200, 320))
    assert_ids_follow_appearance(
        lambda frame: tracker.update(boxes, frame, feats=adapter.get_features(boxes.xyxy, frame)), paths
    )
