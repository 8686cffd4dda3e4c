"""`TrackerAdapter` returns a usable row for every box."""

import numpy as np
import pytest
import torch

import vgosl

SMALL = {"profile": "demo", "backbone": "test_vit", "pretrained": False, "precision": "float32", "cameras": 4}
FRAME = np.random.default_rng(0).integers(256, size=(240, 320, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return vgosl.create_model("baseline", **SMALL)


@pytest.mark.parametrize(
    "box",
    [
        [50, 50, 50, 90],
        [400, 20, 460, 200],
        [90, 90, 50, 50],
        [np.nan] * 4,
        [0.2, 0.2, 0.4, 0.9],
        [-np.inf] * 4,
    ],
    ids=["no width", "outside", "inverted", "NaN", "under a pixel", "infinite"],
)
def test_empty_box_gets_a_row_and_shifts_no_other(model, box):
    vectors = vgosl.TrackerAdapter(model).get_features([[10, 20, 70, 200], box, [280, 100, 340, 280]], FRAME)
    expected = model.embed([FRAME[20:200, 10:70, ::-1], FRAME[100:, 280:, ::-1]])
    assert type(vectors) is np.ndarray and vectors.dtype == np.float32
    assert np.allclose(vectors[::2], expected, atol=1e-5) and np.linalg.norm(vectors[1]) == pytest.approx(1)


@pytest.mark.parametrize("boxes", [[], np.empty((0, 4))])
def test_frame_without_boxes_gives_no_rows(model, boxes):
    assert vgosl.TrackerAdapter(model).get_features(boxes, FRAME).shape == (0, 64)


def test_camera_reaches_the_model(model):
    vectors = vgosl.TrackerAdapter(model, camera=3).get_features([[0, 0, 320, 240]], FRAME)
    assert np.allclose(vectors, model.embed(FRAME, 3, bgr=True), atol=1e-6)
    assert not np.allclose(vectors, model.embed(FRAME, bgr=True), atol=1e-3)


def test_unknown_camera_is_rejected_before_the_first_frame(model):
    with pytest.raises(ValueError, match="door"):
        vgosl.TrackerAdapter(model, camera="door")


def test_asymmetric_metric_is_rejected():
    with pytest.raises(ValueError, match="masked_cosine"):
        vgosl.TrackerAdapter(vgosl.create_model("dpm", **SMALL))


@pytest.mark.parametrize(
    ("boxes", "image", "message"),
    [(np.ones((2, 6)), FRAME, r"boxes must be \[n, 4\]"), ([[0, 0, 9, 9]], FRAME / 255, "image must be uint8")],
)
def test_wrong_input_form_is_an_error_and_not_a_gray_image(model, boxes, image, message):
    with pytest.raises(ValueError, match=message):
        vgosl.TrackerAdapter(model).get_features(boxes, image)
