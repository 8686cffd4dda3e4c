"""Re-ranking with unusual parameters and degenerate features."""

import numpy as np
import pytest
import torch

from vgosl.benchmarks.reference import rerank_reference
from vgosl.retrieval.distances import Euclidean
from vgosl.retrieval.metrics import evaluate
from vgosl.retrieval.reranking import iter_reranked_blocks


@pytest.mark.parametrize("parameters", [(7, 1, 0.0), (3, 9, 0.5)])
def test_reranking_matches_reference_with_tiles_narrower_than_neighbor_lists(parameters, monkeypatch):
    monkeypatch.setattr("vgosl.retrieval.reranking._TILE", 7)
    features = torch.tensor(np.random.default_rng(0).normal(size=(50, 32))).float()
    result = np.concatenate([*iter_reranked_blocks(features[:9], features[9:], Euclidean(), *parameters)])
    expected = rerank_reference(torch.cdist(features, features).numpy(), 9, *parameters)
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("rerank", [False, True])
def test_collapsed_features_are_rejected(rerank):
    with pytest.raises(ValueError, match="Every distance ties: query 0 is at 0 from all 90"):
        evaluate(np.ones((2, 4)), np.ones((90, 4)), [0, 89], range(90), rerank=rerank)
