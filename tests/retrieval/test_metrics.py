"""Input forms and invalid arguments of `evaluate`."""

import numpy as np
import pytest
import torch

from vgosl.retrieval.distances import Embeddings, Euclidean, MaskedCosine
from vgosl.retrieval.metrics import evaluate

rng = np.random.default_rng(0)
LABELS = (
    rng.integers(12, size=40),
    rng.integers(12, size=200),
    rng.integers(3, size=40),
    rng.integers(3, size=200),
)
CENTERS = rng.normal(size=(12, 8))
QUERY, GALLERY = (CENTERS[ids] + rng.normal(size=(len(ids), 8)) for ids in LABELS[:2])
MASKED = [Embeddings(x, MaskedCosine()) for x in (QUERY, GALLERY)]
DISTANCES = rng.integers(10, size=(40, 200))


def test_evaluate_is_independent_of_block_size(monkeypatch):
    expected = evaluate(QUERY, GALLERY, *LABELS).ap
    monkeypatch.setattr("vgosl.retrieval.distances.BLOCK", 7 * 200)
    np.testing.assert_allclose(evaluate(QUERY, GALLERY, *LABELS).ap, expected)


def test_evaluate_accepts_tensors_and_read_only_arrays():
    expected, read_only = evaluate(QUERY, GALLERY, *LABELS).mAP, GALLERY.astype(np.float32)
    read_only.flags.writeable = False
    assert evaluate(torch.tensor(QUERY, requires_grad=True), read_only, *LABELS).mAP == expected
    assert evaluate(torch.tensor(QUERY).bfloat16(), GALLERY, *LABELS).mAP == pytest.approx(expected, abs=0.01)


def test_evaluate_uses_metric_of_embeddings():
    expected = evaluate(None, None, *LABELS, distances=MaskedCosine().distances(*map(torch.tensor, MASKED))).mAP
    assert evaluate(*MASKED, *LABELS).mAP == expected != evaluate(QUERY, GALLERY, *LABELS).mAP
    assert evaluate(QUERY, GALLERY, *LABELS, metric=MaskedCosine()).mAP == expected


def test_equal_vectors_are_one_image_only_under_equal_cameras():
    assert evaluate(np.eye(3), np.eye(3), "abc", "abc", [1, 1, 1], [2, 2, 2]).mAP == 1
    with pytest.raises(ValueError, match="the query itself"):
        evaluate(np.eye(3), np.eye(3), "abc", "abc")


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ((QUERY * np.nan, GALLERY), {}, "query features contain NaN"),
        ((QUERY, GALLERY[:, :4]), {}, "query has width 8 and gallery 4"),
        ((QUERY[:5], GALLERY), {}, r"\(5, 200\) features, but \(40, 200\) ids"),
        ((QUERY[0], GALLERY), {}, r"shape \[images, width\]"),
        ((MASKED[0], GALLERY), {}, "Cannot mix"),
        (MASKED, {"metric": Euclidean()}, "Cannot mix"),
        ((None, None), {}, "Pass query and gallery features"),
        ((QUERY, GALLERY), {"distances": DISTANCES}, "one or the other"),
        ((None, None), {"distances": DISTANCES.T}, r"shape \(200, 40\)"),
        ((None, None), {"distances": np.where(DISTANCES, 1, np.nan)}, "contain NaN"),
        ((None, None), {"distances": DISTANCES, "rerank": True}, "pass features, not distances"),
    ],
)
def test_evaluate_rejects_invalid_arguments(features, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(*features, *LABELS, **options)
