"""`cluster_tracklets` with a model whose vectors are an image's colors, and linkage in blocks."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import pdist
from sklearn.metrics import adjusted_rand_score
from torch.nn.functional import normalize

from vgosl import cluster_tracklets, load_dataset
from vgosl.methods.embedder import Embedder
from vgosl.methods.registry import configure
from vgosl.retrieval.distances import Embeddings, Euclidean, MaskedCosine
from vgosl.tracking import linkage
from vgosl.tracking.track_files import read_crops

PERSON_COUNT = 6


class PixelModel(Embedder):
    cameras = ()

    def __init__(self, metric=None):
        self.config, self.metric, self.image_count = configure(), metric or Euclidean(), 0

    def embed_pixels(self, pixels, cameras):
        self.image_count += int(pixels.any((1, 2, 3)).sum())
        features = normalize(torch.tensor(pixels[:, 8::16, 8::16] - 127.5).flatten(1).float())
        return features if self.metric == Euclidean() else normalize(torch.cat([features, features * 0 + 1], 1))


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    "Write `<person>_<view>.png`: a random pattern per person, with noise per view."
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for person, pattern in enumerate(rng.integers(30, 226, (PERSON_COUNT, 8, 4, 3))):
        for view in range(4):
            Image.fromarray(np.uint8(pattern + rng.integers(-30, 30, pattern.shape))).save(
                f"{person}_{view}.png"
            )


def make_crops(camera, views=(0, 1), **columns):
    "Every person passes `camera` once; track numbers differ between cameras."
    rows = [
        {"path": f"{person}_{view}.png", "tracklet": (person + views[0]) % PERSON_COUNT, "frame": view % 2 + 1}
        for view in views
        for person in range(PERSON_COUNT)
    ]
    return pd.DataFrame(rows).assign(camera=camera, **columns)


def assert_identities_are_people(result):
    assert adjusted_rand_score([Path(path).name[0] for path in result.path], result.identity) == 1


@pytest.mark.parametrize("metric", [Euclidean(), MaskedCosine()])
def test_default_threshold_links_people_across_cameras(metric):
    result = cluster_tracklets(PixelModel(metric), [make_crops("door"), make_crops("yard", (2, 3))])
    assert_identities_are_people(result)
    assert result.identity[0] == "person door/0"


def test_output_file_is_a_dataset_that_can_be_moved():
    result = cluster_tracklets(PixelModel(), [make_crops("=1"), make_crops("007", (2, 3))], "identities.csv")
    assert (
        read_crops("identities.csv").equals(result)
        and str(Path.cwd()) not in Path("identities.csv").read_text()
    )
    data = load_dataset("identities.csv")
    assert_identities_are_people(pd.concat([data.train, data.query, data.gallery]))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        cluster_tracklets(PixelModel(), result, "identities.csv")


@pytest.mark.parametrize(
    ("first", "second", "is_linked"),
    [
        ({"frame": [1, 9]}, {"frame": [9, 12]}, False),
        ({"frame": [1, 9]}, {"frame": [4, 5]}, False),
        ({"frame": [1, 9]}, {"frame": [10, 12]}, True),
        ({"frame": [1, 9], "time": [0, 0.3]}, {"frame": [5, 12], "time": None}, False),
        ({"time": [0.5, 2]}, {"time": [1, 3]}, False),
        ({"frame": [1, 9], "camera": "a"}, {"frame": [1, 9], "camera": "b"}, True),
        ({"time": [0, 9], "video": "a"}, {"time": [0, 9], "video": "b"}, True),
        ({"time": [2e9, 2e9 + 9], "video": "a"}, {"time": [2e9 + 5, 2e9 + 20], "video": "b"}, False),
        ({"time": [2e9, 2e9 + 9], "video": "a"}, {"time": [2e9 + 10, 2e9 + 20], "video": "b"}, True),
    ],
)
def test_tracklets_are_linked_unless_they_overlap_on_one_camera(first, second, is_linked):
    crops = [pd.DataFrame({"path": ["0_0.png"] * 2, "tracklet": n, **x}) for n, x in enumerate([first, second])]
    assert cluster_tracklets(PixelModel(), crops, per_tracklet=1).identity.nunique() == 2 - is_linked


def test_equal_track_numbers_in_two_videos_are_two_tracklets():
    crops = [make_crops("door", video="monday"), make_crops("door", (2, 3), video="tuesday")]
    assert_identities_are_people(cluster_tracklets(PixelModel(), pd.concat(crops)))


def test_lists_with_equal_labels_are_rejected():
    with pytest.raises(ValueError, match="tracklet='2' with camera='door'"):
        cluster_tracklets(PixelModel(), [make_crops("door"), make_crops("door", (2, 3))])


def test_per_tracklet_limits_the_embedded_images():
    result = cluster_tracklets(model := PixelModel(), make_crops("door", range(4)), per_tracklet=2)
    assert (model.image_count, len(result)) == (2 * PERSON_COUNT, 4 * PERSON_COUNT)


@pytest.mark.parametrize("metric", [Euclidean(), MaskedCosine()])
def test_one_tracklet_is_one_identity(metric):
    assert cluster_tracklets(PixelModel(metric), make_crops("door")[:1]).identity.tolist() == ["person door/0"]


@pytest.mark.parametrize("option", [{"threshold": 0}, {"per_tracklet": 0}, {"output_file": "linked"}])
def test_invalid_clustering_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        cluster_tracklets(PixelModel(), make_crops("door"), **option)


def test_crops_without_tracklets_are_rejected():
    with pytest.raises(ValueError, match="columns path and tracklet"):
        cluster_tracklets(PixelModel(), make_crops("door").drop(columns="tracklet"))


def test_centering_removes_a_camera_offset():
    rng = np.random.default_rng(0)
    people, cameras = np.tile(np.arange(50), 2), np.repeat([0, 1], 50)
    vectors = np.float32(rng.normal(size=(50, 64))[people] + 2 * rng.normal(size=(2, 64))[cameras])
    linkage.center_by_camera(vectors, cameras)
    clusters = linkage.link_vectors(Embeddings(vectors, Euclidean()), np.full((100, 3), np.nan), 0.8)
    assert np.array_equal(clusters, people)


def test_blocks_keep_the_guarantees_and_agree_with_one_block(monkeypatch):
    rng = np.random.default_rng(0)
    vectors = Embeddings(rng.normal(size=(60, 16)).repeat(5, 0) + rng.normal(0, 0.5, (300, 16)), Euclidean())
    starts = rng.integers(30, size=300)
    spans = np.column_stack([rng.integers(3, size=300), starts, starts + 3])
    expected = linkage.link_vectors(vectors, spans, 4)

    sizes, link_block = [], linkage._link_block
    monkeypatch.setattr(linkage, "BLOCK_SIZE", 32)
    monkeypatch.setattr(
        linkage, "_link_block", lambda x, *others: sizes.append(len(x)) or link_block(x, *others)
    )
    clusters = linkage.link_vectors(vectors, spans, 4)
    assert max(sizes) == 32 and adjusted_rand_score(expected, clusters) > 0.95
    for cluster in set(clusters):
        assert pdist(vectors[clusters == cluster]).max(initial=0) <= 4
        assert all(a[0] != b[0] or abs(a[1] - b[1]) > 3 for a, b in combinations(spans[clusters == cluster], 2))
