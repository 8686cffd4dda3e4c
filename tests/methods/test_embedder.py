"""Input forms, camera labels and foreign vectors in `embed` and `to_embeddings`."""

import numpy as np
import pytest
import torch
from PIL import Image

import vgosl
from vgosl.methods.embedder import to_embeddings
from vgosl.retrieval.distances import Embeddings

IMAGES = np.random.default_rng(0).integers(256, size=(3, 128, 64, 3), dtype=np.uint8)
OVERRIDES = {"backbone": "test_vit", "pretrained": False, "precision": "float32", "depth": 2, "profile": "demo"}


@pytest.fixture(scope="module")
def model():
    return vgosl.create_model("baseline", cameras=4, **OVERRIDES)


@pytest.mark.parametrize(
    "images",
    [IMAGES[0] / 255, IMAGES[0].transpose(2, 0, 1), [IMAGES[0].astype(np.float32)], torch.zeros(2, 3, 128, 64)],
)
def test_embed_rejects_float_or_channels_first_images(model, images):
    with pytest.raises(ValueError, match="uint8 HWC"):
        model.embed(images)


def test_embed_resizes_files_and_arrays_identically(model, tmp_path):
    (image := Image.fromarray(IMAGES[0]).resize((100, 230))).save(tmp_path / "large.png")
    assert np.array_equal(model.embed(tmp_path.glob("*.png")), model.embed(np.asarray(image)))


@pytest.mark.parametrize("cameras", [[], [1], [1, 2, 3, 4]])
def test_embed_rejects_wrong_camera_count(model, cameras):
    with pytest.raises(ValueError, match="one camera per image"):
        model.embed(IMAGES, cameras)


def test_embed_normalizes_camera_labels(model):
    vectors = model.embed(IMAGES, torch.tensor([1, 2, 3]))
    assert np.array_equal(model.embed(IMAGES, iter([1, 2.0, "3"])), vectors)
    assert not np.allclose(vectors, model.embed(IMAGES), atol=1e-3)


@pytest.mark.parametrize("camera", [2, "2", np.int64(2), torch.tensor(2)])
def test_embed_applies_scalar_camera_to_all_batches(model, camera):
    images = [*IMAGES] * 15
    assert np.array_equal(model.embed(iter(images), camera), model.embed(images, [2] * 45))


@pytest.mark.parametrize("cameras", [[1, 12, "door"], [1, None, np.nan], [None] * 3])
def test_embed_treats_unseen_or_missing_label_as_unknown_camera(model, cameras):
    assert np.allclose(model.embed(IMAGES, cameras)[1:], model.embed(IMAGES)[1:], atol=1e-6)


@pytest.mark.parametrize("cameras", ["cam1", ["cam1", None, "cam2"]])
def test_embed_lists_known_cameras_if_no_label_is_known(model, cameras):
    with pytest.raises(ValueError, match=r"cam1.*Its cameras are 1, 2, 3, 4"):
        model.embed(IMAGES, cameras)


def test_embed_ignores_cameras_without_camera_embedding():
    model = vgosl.create_model("baseline", cameras=4, camera_weight=0, **OVERRIDES)
    assert np.array_equal(model.embed(IMAGES, "cam1"), model.embed(IMAGES))


def test_to_embeddings_accepts_one_vector_as_list(model):
    assert to_embeddings(model, model.embed(IMAGES)[0].tolist(), model.embed([])).shape == (1, 64)


def test_to_embeddings_keeps_pooled_flags(model):
    parts, blank = [model.embed(IMAGES, pool=True), model.embed(IMAGES[0])], model.embed([])
    assert to_embeddings(model, parts, blank).pooled.tolist() == [True, False]
    assert to_embeddings(model, np.asarray(parts[0]), blank).pooled is None


def test_to_embeddings_rejects_other_weights(model):
    with pytest.raises(ValueError, match="their weights_id is other"):
        to_embeddings(model, [Embeddings(model.embed(IMAGES), model.metric, "other")], model.embed([]))


@pytest.mark.parametrize(
    ("items", "message"),
    [(np.ones(3), "their width is 3"), (np.full(64, np.nan), "NaN"), (np.ones((128, 64, 3)), "uint8 HWC")],
)
def test_to_embeddings_rejects_invalid_array(model, items, message):
    with pytest.raises(ValueError, match=message):
        to_embeddings(model, items, model.embed([]))
