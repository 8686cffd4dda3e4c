"""Metrics on degenerate input, and the attributes of `Embeddings` through NumPy operations."""

import copy
import pickle

import numpy as np
import pytest
import torch

from vgosl.retrieval.distances import (
    Embeddings,
    Euclidean,
    MaskedCosine,
    concat_pooled_flags,
    get_metric,
    to_vectors,
)

POOLED = [False, True, True, False, True, False]


@pytest.fixture
def features():
    return Embeddings(np.random.default_rng(0).normal(size=(6, 32)), MaskedCosine(), "a model", POOLED)


def test_masked_cosine_of_zero_query_is_one():
    assert MaskedCosine().distances(torch.zeros(1, 4), torch.ones(2, 4)).tolist() == [[1, 1]]


def test_masked_cosine_rejects_odd_width():
    with pytest.raises(ValueError, match="width 3"):
        MaskedCosine().distances(torch.ones(1, 3), torch.ones(1, 3))


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x[:2],
        lambda x: x[::-1, :],
        lambda x: x[1],
        lambda x: x[1][None],
        lambda x: x[[3, 1]],
        lambda x: x[x[:, 0] > 0],
        lambda x: x / np.linalg.norm(x, axis=1, keepdims=True),
        lambda x: np.concatenate([x[4:], x]),
        lambda x: np.vstack([x[2], x[1:]]),
        lambda x: np.stack(list(x)[::-1]),
        lambda x: x.copy(),
        np.copy,
        copy.copy,
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
    ],
)
def test_embeddings_keep_attributes_of_each_row(features, operation):
    result = operation(features)
    assert (result.metric, result.weights_id) == (MaskedCosine(), "a model")
    source_rows = (np.atleast_2d(np.asarray(result)) @ np.asarray(features).T).argmax(1)
    assert result.pooled.shape == result.shape[:-1]
    assert result.pooled.ravel().tolist() == [POOLED[row] for row in source_rows]


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: np.stack([x[:3].mean(0), x[3:].mean(0)]),
        lambda x: 0.9 * x[0] + 0.1 * np.asarray(x[3]),
        lambda x: np.roll(x, 1, axis=0),
        lambda x: np.concatenate([x, x], axis=1),
        lambda x: x.__setitem__(0, x[1]) or x,
    ],
)
def test_pooled_is_unknown_after_rows_are_combined(features, operation):
    result = operation(features)
    assert (result.metric, result.weights_id, result.pooled) == (MaskedCosine(), "a model", None)


def test_concat_pooled_flags_is_unknown_with_plain_array(features):
    assert concat_pooled_flags([features[1], features[:2]]).tolist() == [True, False, True]
    assert concat_pooled_flags([features, np.asarray(features)]) is None


def test_reductions_of_embeddings_are_plain(features):
    assert type(features @ features.T) is type(features > 0) is type(features.sum(1)) is np.ndarray
    assert isinstance(features.max(), np.float32) and isinstance(features[0] @ features[1], np.float32)


def test_get_metric_of_plain_arrays(features):
    assert get_metric(np.ones((2, 4)), torch.ones(2, 4)) == Euclidean()
    assert get_metric(features, np.asarray(features), given=MaskedCosine()) == MaskedCosine()


def test_mixed_metrics_are_rejected(features):
    with pytest.raises(ValueError, match="Cannot mix"):
        features + Embeddings(features, Euclidean())
    with pytest.raises(ValueError, match="Cannot mix"):
        get_metric(features, given=Euclidean())


def test_mixed_weights_ids_match_no_model(features):
    assert np.vstack([features, Embeddings(features, MaskedCosine(), "another")]).weights_id == "several models"


def test_pool_keeps_attributes_and_sets_flags(features):
    result = features.pool(by=torch.tensor([5, 2, 1, 3, 1, 5]))
    assert (result.shape, result.metric, result.weights_id) == ((4, 32), MaskedCosine(), "a model")
    assert result.pooled.tolist() == [True, True, True, False]
    assert features[:0].pool(by=[]).shape == (0, 32) and features[0].pool().shape == (1, 32)


@pytest.mark.parametrize("labels", [[1, 2], [1, None, 2]])
def test_pool_rejects_missing_labels(features, labels):
    with pytest.raises(ValueError, match="one label for each of the 3 vectors"):
        features[:3].pool(by=labels)


def test_pool_rejects_empty_tracklet(features):
    with pytest.raises(ValueError, match="Cannot pool 0 vectors"):
        features[:0].pool()


def test_to_vectors_rejects_nan():
    with pytest.raises(ValueError, match="query features contain NaN or infinity in 1 rows, first in row 1"):
        to_vectors([[0, 1], [np.nan, 1]], "query")
