"""The real benchmarks, if they are in the data root."""

from pathlib import Path

import pandas as pd
import pytest

import vgosl
from vgosl.data.dataset import CAMERA_FREE, DatasetNotFoundError, validate_dataset

COUNTS = {  # images and identities of train, query and gallery, as the datasets' papers give them
    "market1501": [
        (12936, 751),
        (3368, 750),
        (19732 - 3819, 750 + 1),
    ],  # without the junk; with the distractors
    "dukemtmc_reid": [(16522, 702), (2228, 702), (17661, 1110)],
    "occluded_duke": [(15618, 702), (2210, 519), (17661, 1110)],
    "msmt17": [(32621, 1041), (11659, 3060), (82161, 3060)],
    "partial_reid": [(0, 0), (300, 60), (300, 60)],
    "partial_reid:occluded": [(0, 0), (300, 60), (300, 60)],
    "mot17": [(0, 0), (403, 109), (569, 195)],
    "occluded_reid": [(0, 0), (1000, 200), (1000, 200)],
}


def load_or_skip(name):
    try:
        return vgosl.load_dataset(name)
    except DatasetNotFoundError:
        pytest.skip(f"{name} is not in the data root")


@pytest.mark.parametrize("name", COUNTS)
@pytest.mark.slow
def test_load_dataset_gives_published_counts(name):
    data = load_or_skip(name)
    assert [(len(x), x.identity.nunique()) for x in (data.train, data.query, data.gallery)] == COUNTS[name]


@pytest.mark.parametrize("name", ["market1501", "partial_reid", "partial_reid:occluded"])
@pytest.mark.slow
def test_validate_dataset_has_no_false_positives(name):
    assert validate_dataset(load_or_skip(name)) == (() if name == "market1501" else (CAMERA_FREE,))


@pytest.mark.slow
def test_load_dataset_reads_market1501_csv_like_the_benchmark(tmp_path):
    expected = load_or_skip("market1501")
    root = Path(expected.query.path[0]).parents[1]
    records = [
        (path, path.name.partition("_")[0], directory)
        for directory in ("bounding_box_train", "query", "bounding_box_test")
        for path in sorted((root / directory).glob("*.jpg"))
    ]
    pd.DataFrame(records, columns=["path", "identity", "split"]).to_csv(tmp_path / "market.csv", index=False)
    data = vgosl.load_dataset(tmp_path / "market.csv")
    assert data.gallery.path.equals(expected.gallery.path) and data.query.path.equals(expected.query.path)
    assert data.notes == ("Dropped junk images, with the identity -1: 3,819.",)
