"""Interval coverage, rank binning, pooling and memory of the verification rates."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from vgosl.retrieval.distances import Embeddings, Euclidean
from vgosl.retrieval.verification import LabeledVectors, VerificationPairs, compute_pair_distances


def sample_sides(rng, identity_count):
    identities = np.repeat(np.arange(identity_count), 2)
    centers = rng.standard_normal((identity_count, 8))[identities]
    noisy = centers + 0.5 * rng.standard_normal((2, *centers.shape))
    return [LabeledVectors(Embeddings(x, Euclidean()), pd.DataFrame({"identity": identities})) for x in noisy]


@pytest.mark.slow
def test_intervals_cover_population_rates():
    rng, threshold = np.random.default_rng(0), 1.7

    def estimate_rates(identity_count):
        pairs = VerificationPairs(*sample_sides(rng, identity_count))
        return pairs.estimate_false_match_rate(threshold), pairs.estimate_false_alarm_rate(threshold, 50)

    expected = [rate.value for rate in estimate_rates(1000)]
    _, low, high = np.array([estimate_rates(40) for _ in range(100)]).transpose(2, 0, 1)
    assert (((low <= expected) & (expected <= high)).mean(0) >= 0.9).all()


@pytest.mark.parametrize("threshold", [1.5, 3, 5])
def test_binned_false_match_rate_is_tight_upper_bound(threshold):
    query, gallery = sample_sides(np.random.default_rng(0), 300)
    is_impostor = query.labels.values != gallery.labels.identity.values
    expected = (cdist(query.vectors, gallery.vectors)[is_impostor] <= threshold).mean()
    assert (
        0.9999 <= VerificationPairs(query, gallery).estimate_false_match_rate(threshold).value / expected < 1.02
    )


def test_extrapolated_distances_approach_unlimited_pooling():
    rng, identities = np.random.default_rng(0), np.repeat(np.arange(40), 9)
    centers = 1 + rng.standard_normal((40, 256))
    vectors = Embeddings(centers[identities] + rng.standard_normal((360, 256)), Euclidean())
    images = LabeledVectors(vectors, pd.DataFrame({"identity": identities})).select_rows(rng.permutation(360))
    expected, is_impostor = np.sqrt(2 * cdist(centers, centers, "cosine")), ~np.eye(40, dtype=bool)
    plain, extrapolated = (
        (compute_pair_distances(pooled, pooled) - expected)[is_impostor].mean()
        for pooled in (images.pool("identity"), images.pool("identity", extrapolate=True))
    )
    assert abs(extrapolated) < plain / 4


@pytest.mark.slow
def test_memory_is_at_most_linear_in_identities():
    peaks = []
    for identity_count in (500, 2000):
        sides = sample_sides(np.random.default_rng(0), identity_count)
        tracemalloc.start()
        pairs = VerificationPairs(*sides)
        pairs.find_pair_threshold(0.01), pairs.find_search_threshold(0.05, 100)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 4.5 * peaks[0]
