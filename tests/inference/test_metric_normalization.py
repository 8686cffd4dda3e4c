"""A metric that defines `normalize` keeps `[parts, visibility]` intact in scoring, pooling, search and ONNX."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from children import make_tiny_request
from torch.nn import functional as F

import vgosl
from vgosl.data.dataset import get_evaluation_labels
from vgosl.data.images import decode_images
from vgosl.methods.baseline import Baseline
from vgosl.retrieval.distances import Metric


@dataclass(frozen=True)
class SharedParts(Metric):
    "The mean cosine distance of the parts that both images show. A vector is 4 parts of 16, and 4 visibilities."

    name = "shared_parts"
    threshold: float = 0.5

    def normalize(self, features):
        parts = F.normalize(features[:, :64].unflatten(1, (4, 16)), dim=2)
        return torch.cat([parts.flatten(1), features[:, 64:]], dim=1)

    def distances(self, query, gallery):
        products = (query[:, None, :64] * gallery[:, :64]).unflatten(2, (4, 16)).sum(3)
        shared = (query[:, None, 64:] > self.threshold) & (gallery[:, 64:] > self.threshold)
        return 1 - (products * shared).sum(2) / shared.sum(2).clamp(min=1)


class PartsAndVisibility(Baseline):
    metric = SharedParts()

    def features(self, images, cameras=None):
        brightness = images.unflatten(2, (4, -1)).mean((1, 3, 4))
        return torch.cat(
            [self.backbone(images), (brightness - brightness.mean(1, True)).mul(5).sigmoid() + 0.2], 1
        )


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    options = {"profile": "demo", "backbone": "test_vit", "pretrained": False, "precision": "float32"}
    return vgosl.create_model(PartsAndVisibility, depth=2, **options).eval()


@pytest.fixture(scope="module")
def data():
    return make_tiny_request()["dataset"]


@pytest.fixture(scope="module")
def expected_distances(model, data):
    "The distances from a loop over the unnormalized features."

    def compute_features(paths):
        images = model.preprocess_pixels(torch.from_numpy(decode_images(paths, (128, 64), "bilinear")))
        return model.features(images).detach()

    def compute_distance(a, b):
        cosines = F.cosine_similarity(a[:64].view(4, 16), b[:64].view(4, 16))
        return 1 - cosines[torch.minimum(a[64:], b[64:]) > 0.5].mean().item()

    queries, gallery = compute_features(data.query.path), compute_features(data.gallery.path)
    assert (gallery[:, 64:] < 0.5).any()
    return np.array([[compute_distance(a, b) for b in gallery] for a in queries])


def test_score_uses_unscaled_visibility(model, data, expected_distances):
    expected = vgosl.evaluate(distances=expected_distances, **get_evaluation_labels(data))
    np.testing.assert_allclose(vgosl.score(model, data).ap, expected.ap)


def test_saved_gallery_uses_unscaled_visibility(model, data, expected_distances, tmp_path):
    vgosl.Gallery(model).add(list(data.gallery.path)).save(tmp_path / "people.gallery")
    results = vgosl.Gallery.open(model, tmp_path / "people.gallery").search(list(data.query.path), k=3)
    np.testing.assert_allclose(results.distance, np.sort(expected_distances)[:, :3].ravel(), atol=1e-5)


def test_pooling_averages_visibility_and_normalizes_each_part(model, data):
    vectors = model.embed(data.gallery.path[:5])
    pooled = np.asarray(vectors.pool(by=[1, 1, 2, 1, 2]))
    np.testing.assert_allclose(pooled[0, 64:], np.asarray(vectors)[[0, 1, 3], 64:].mean(0), rtol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(pooled[:, :64].reshape(2, 4, 16), axis=2), 1, rtol=1e-6)


@pytest.mark.slow
def test_onnx_file_keeps_normalization_and_metric(model, data, tmp_path):
    pytest.importorskip("onnxruntime")
    exported = vgosl.load_model(vgosl.export_onnx(model, tmp_path / "model.onnx"))
    actual, expected = (each.embed(data.query.path) for each in (exported, model))
    assert actual.metric == SharedParts()
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), atol=1e-4)


def test_default_normalization_of_visibility_is_reported_as_ties(model, data, monkeypatch):
    monkeypatch.delattr(SharedParts, "normalize")
    with pytest.raises(ValueError, match=r"Every distance ties.*define `normalize`"):
        vgosl.score(model, data)
