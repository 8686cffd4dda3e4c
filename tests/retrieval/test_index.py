"""Exact search against SciPy, with masks, ties and custom metrics, and its memory use."""

import tracemalloc

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from vgosl.retrieval.distances import Euclidean, MaskedCosine, Metric
from vgosl.retrieval.index import Index, compute_precise_distances


class Manhattan(Metric):
    name = "manhattan"

    def distances(self, query, gallery):
        return (query[:, None] - gallery).abs().sum(-1)


def compute_masked_cosine(queries, vectors):
    halves = [np.split(query.astype(float), 2) for query in queries]
    return np.vstack([cdist([feature], mask * vectors[:, :48], "cosine") for feature, mask in halves])


REFERENCES = {
    Euclidean(): cdist,
    MaskedCosine(): compute_masked_cosine,
    Manhattan(): lambda a, b: cdist(a, b, "cityblock"),
}


def sample_cluster(count, spread, width=96):
    vectors = 1 + spread * np.random.default_rng(count).standard_normal((count, width))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("metric", REFERENCES, ids=lambda metric: metric.name)
@pytest.mark.parametrize("spread", [1e-3, 10])
def test_search_matches_scipy_after_add_and_compact(metric, spread, monkeypatch):
    monkeypatch.setattr("vgosl.retrieval.index.BLOCK", 2**17)  # several parts
    vectors, queries, index = sample_cluster(900, spread), sample_cluster(270, spread), Index(metric, 96)
    assert index.search(queries, 3)[0].shape == (270, 0)
    for chunk in np.split(vectors, [0, 1, 2, 3, 500]):
        index.add(chunk)
    index.compact(0, kept := np.flatnonzero(np.random.default_rng(0).random(900) < 0.7))
    expected = REFERENCES[metric](queries, vectors[kept])
    for k in (4, 300, 5000):
        rows, distances = index.search(queries, k)
        assert (rows == expected.argsort(kind="stable")[:, :k]).all()
        np.testing.assert_allclose(distances, np.sort(expected)[:, :k], atol=1e-13)


@pytest.mark.parametrize("metric", REFERENCES, ids=lambda metric: metric.name)
@pytest.mark.parametrize("allowed", [[], [899], [3, 700, 701], range(0, 900, 2), range(600, 900)])
def test_search_applies_mask_before_top_k(metric, allowed, monkeypatch):
    monkeypatch.setattr("vgosl.retrieval.index.BLOCK", 2**12)
    vectors, queries, index = sample_cluster(900, 1e-3), sample_cluster(9, 1e-3), Index(metric, 96)
    index.add(vectors)
    allowed = np.array(allowed, int)
    expected = allowed[REFERENCES[metric](queries, vectors[allowed]).argsort()[:, :5]]
    assert np.array_equal(index.search(queries, 5, np.isin(np.arange(900), allowed))[0], expected)


@pytest.mark.parametrize("metric", REFERENCES, ids=lambda metric: metric.name)
def test_ties_keep_insertion_order_in_emptied_index(metric):
    vectors, index = sample_cluster(4, 10), Index(metric, 96)
    index.add(vectors)
    index.compact(0, np.arange(0))
    index.add(np.vstack([vectors[1:], vectors[[0] * 301]]))
    assert [row for row in index.search(vectors[:1], 304)[0][0] if row > 2] == list(range(3, 304))
    assert index.search(vectors[:0], 2)[0].shape == (0, 2)


def test_precise_distances_support_metric_with_float32_parameters():
    class Projected(Metric):
        name = "projected"

        def distances(self, query, gallery):
            return torch.cdist(query @ torch.eye(96, 8), gallery @ torch.eye(96, 8))

    queries, vectors = sample_cluster(3, 10), sample_cluster(900, 10)
    assert np.allclose(
        compute_precise_distances(Projected(), queries, vectors), cdist(queries[:, :8], vectors[:, :8])
    )


def test_add_reallocates_logarithmically_often():
    index, capacities = Index(Euclidean(), 4), set()
    for vector in sample_cluster(2000, 1, 4):
        index.add(vector[None])
        capacities.add(len(index.vectors.base))
    assert len(capacities) < 25


@pytest.mark.slow
def test_search_memory_is_bounded():
    index = Index(Euclidean(), 4)
    index.add(sample_cluster(100_000, 10, 4))
    tracemalloc.start()
    index.search(sample_cluster(1000, 10, 4), 1)  # the full distance matrix would take 400 MB
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
