"""Our protocol and AP on the real Market-1501, against the dataset's own ground truth."""

from pathlib import Path

import numpy as np
import pytest
from scipy.io import loadmat
from sklearn.metrics import average_precision_score

import vgosl
from vgosl.data.dataset import DatasetNotFoundError, get_evaluation_labels
from vgosl.retrieval.protocol import MatchProtocol

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def market():
    try:
        data = vgosl.load_dataset("market1501")
    except DatasetNotFoundError:
        pytest.skip("Market-1501 is not under the data root")
    if not (Path(data.query.path[0]).parents[1] / "gt_query").is_dir():
        pytest.skip("this copy of Market-1501 has no gt_query directory")
    return data


@pytest.fixture(scope="module")
def official(market):
    "Return a function that gives the gallery indices in a query's `good` or `junk` file."
    root = Path(market.query.path[0]).parents[1]
    names = sorted(path.name for path in (root / "bounding_box_test").glob("*.jpg"))
    assert len(names) == 19732
    indices = {Path(path).name: row for row, path in enumerate(market.gallery.path)}

    def read_indices(query, kind):
        stem = Path(market.query.path[query]).name.split(".")[0]
        numbers = loadmat(root / "gt_query" / f"{stem}_{kind}.mat")[f"{kind}_index"].ravel()
        listed = [names[int(number) - 1] for number in numbers]
        return sorted(indices[name] for name in listed if not name.startswith("-1"))

    return read_indices


def test_protocol_matches_equal_official_lists(market, official):
    protocol = MatchProtocol(**get_evaluation_labels(market))
    assert protocol.shape == (3368, 15913)
    for query in range(3368):
        assert sorted(protocol.get_match_indices(query)) == official(query, "good")


def test_evaluate_ap_equals_scikit_learn_on_official_lists(market, official):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(1502, 16))
    query, gallery = (
        centers[frame.identity] + 0.7 * rng.normal(size=(len(frame), 16))
        for frame in (market.query, market.gallery)
    )
    scores = vgosl.evaluate(query, gallery, **get_evaluation_labels(market))
    assert scores.skipped == 0
    for i in range(0, 3368, 20):
        rows = np.setdiff1d(np.arange(len(gallery)), official(i, "junk"))
        similarity = -np.linalg.norm(gallery[rows] - query[i], axis=1)
        expected = average_precision_score(np.isin(rows, official(i, "good")), similarity)
        assert scores.ap[i] == pytest.approx(expected, abs=1e-4)
