"""Evaluation labels, and the findings that stop or qualify a run."""

import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from dataset_helpers import (
    count_matches,
    make_market_names,
    read_pixels,
    score_dataset,
    write_csv,
    write_images,
    write_tracker_crops,
)
from PIL import Image

from vgosl.data.dataset import (
    Dataset,
    make_split_frame,
    validate_dataset,
)
from vgosl.data.images import MAX_PIXELS, read_image
from vgosl.data.loading import load_dataset


def test_load_dataset_keeps_labels_of_two_datasets_distinct(tmp_path):
    sources = [write_images(tmp_path / "a/crops", make_market_names()), tmp_path / "b/crops"]
    write_images(sources[1], [f"{identity}/{index}.jpg" for identity in range(1, 9) for index in range(2)])
    first, second = map(load_dataset, sources)
    both = load_dataset(sources)
    assert both.train.identity.nunique() == first.train.identity.nunique() + second.train.identity.nunique()
    assert count_matches(both).tolist() == [*count_matches(first), *count_matches(second)]
    assert any("joined" in note for note in validate_dataset(both))


@pytest.mark.parametrize("camera", ["", "_c1"])
def test_evaluation_labels_are_camera_free_without_two_cameras(tmp_path, camera):
    root = write_images(
        tmp_path / "crops",
        [f"gallery/{identity}/{identity}{camera}_{n}.png" for identity in range(12) for n in (0, 1)],
    )
    for identity in range(12):
        (root / f"query/{identity}").mkdir(parents=True)
        shutil.copy(root / f"gallery/{identity}/{identity}{camera}_0.png", root / f"query/{identity}")
    copied = load_dataset(root)
    for data in (copied, replace(copied, query=copied.gallery[::2])):
        notes = " ".join(validate_dataset(data))
        assert "camera-free" in notes and "also in the gallery: 12" in notes
        assert score_dataset(data, lambda row: np.eye(12)[int(row.identity)]).mAP == 1
        assert score_dataset(data, read_pixels).rank(1) < 0.5


def test_evaluation_labels_ignore_camera_numbering(tmp_path):
    data = load_dataset(write_images(tmp_path / "crops", make_market_names((1, 5, 9), (12, 5))))
    assert validate_dataset(data) == () and sorted(set(data.train.camera)) == [1, 5, 9]
    renamed = {x: getattr(data, x).assign(camera=lambda t: 100 - t.camera) for x in ("query", "gallery")}
    assert score_dataset(replace(data, **renamed), read_pixels).mAP == score_dataset(data, read_pixels).mAP


def test_validate_dataset_reports_consecutive_frames_without_tracklets(tmp_path):
    records = [
        (*record, "gallery" if n % 6 else "query") for n, record in enumerate(write_tracker_crops(tmp_path))
    ]
    tracked = load_dataset(
        write_csv(tmp_path / "a.csv", "path,identity_in_video,video,tracklet,split", records)
    )
    assert count_matches(tracked).tolist() == [3] * 8  # the other pass
    assert score_dataset(tracked, read_pixels).rank(1) < 0.5 and "inflated" not in " ".join(
        validate_dataset(tracked)
    )

    untracked = load_dataset(write_csv(tmp_path / "b.csv", "path,identity_in_video,video,other,split", records))
    assert score_dataset(untracked, read_pixels).rank(1) == 1
    assert any("inflated" in note and "8 of the queries" in note for note in validate_dataset(untracked))


@pytest.mark.parametrize(
    ("gallery", "cause"),
    [(["3_c1_1.jpg"], "none of the query identities"), (["1_c1_1.jpg", "2_c2_1.jpg"], "own camera")],
)
def test_validate_dataset_names_cause_of_no_matches(tmp_path, gallery, cause):
    write_images(tmp_path / "crops/query", ["1_c1_0.jpg", "2_c2_0.jpg"])
    write_images(tmp_path / "crops/gallery", gallery)
    with pytest.raises(ValueError, match=cause):
        validate_dataset(load_dataset(tmp_path / "crops"))


def test_validate_dataset_rejects_leaked_file_and_notes_recompressed_copy(tmp_path):
    data = load_dataset(write_images(tmp_path / "crops", make_market_names()))
    shutil.copy(data.query.path[0], data.train.path[0])
    with pytest.raises(ValueError, match=r"identical to a training image \(1\).*0005_c1s1_0.*0001_c1s1_0"):
        validate_dataset(data)
    assert validate_dataset(replace(data, official=True)) == ("Test images identical to a training image: 1.",)
    read_image(data.query.path[0]).resize((48, 96)).save(data.train.path[0], quality=60)
    assert data.summary().findings.finding.tolist() == ["leaked_lookalikes"]


@pytest.mark.slow
def test_validate_dataset_lists_every_unreadable_image(tmp_path):
    data = load_dataset(write_images(tmp_path / "crops", make_market_names()))
    bad = [Path(path) for path in (*data.train.path[:3], data.query.path[0], *data.gallery.path[-2:])]
    bad[0].write_bytes(bad[0].read_bytes()[:-300])
    bad[1].write_bytes(b"")
    bad[2].unlink()
    bad[3].write_text("<html>Not found</html>")
    Image.new("1", (10_000, MAX_PIXELS // 10_000 + 1)).save(bad[4], "PNG")
    Image.new("1", (20_000, 10_000)).save(bad[5], "PNG")  # past Pillow's own limit too
    with pytest.raises(ValueError, match="Cannot read 6 of the images") as caught:
        validate_dataset(data)
    assert all(str(path) in str(caught.value) for path in bad)
    assert str(caught.value).count(f"{MAX_PIXELS:,}") == 2
    assert data.summary().findings.finding.tolist().count("unreadable") == 6


@pytest.mark.parametrize(
    ("directory", "identity", "is_reported"),
    [("bounding_box_train", 1, True), ("bounding_box_test", 5, True), ("bounding_box_test", 0, False)],
)
def test_validate_dataset_reports_dominant_identity(tmp_path, directory, identity, is_reported):
    names = make_market_names() + [f"{directory}/{identity:04d}_c2s2_{index}.jpg" for index in range(12)]
    notes = " ".join(validate_dataset(load_dataset(write_images(tmp_path / "crops", names))))
    assert (f"over half of the training or test images: {identity}." in notes) == is_reported


@pytest.mark.slow
def test_validate_dataset_uses_memory_linear_in_images_per_identity(tmp_path):
    root, peaks = write_images(tmp_path, ["query.bmp", "gallery.bmp"]), []
    for count in (400, 2000):
        query, gallery = (
            make_split_frame([str(root / x)] * count, ["ann"] * count) for x in ("query.bmp", "gallery.bmp")
        )
        data = Dataset("long", make_split_frame(), query, gallery)
        validate_dataset(data)  # fills the cache
        tracemalloc.start()
        validate_dataset(data)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 6 * peaks[0]
