"""Datasets that are labeled by directories and file names."""

import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
from dataset_helpers import (
    DIRECTORIES,
    count_matches,
    list_rows,
    make_market_names,
    touch_files,
    write_images,
    write_zip,
)

from vgosl.data.dataset import (
    validate_dataset,
)
from vgosl.data.directory_reader import read_directory
from vgosl.data.loading import load_dataset


@pytest.fixture(autouse=True)
def data_root(tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_DATA_ROOT", str(tmp_path))


def test_load_dataset_skips_ignored_files(tmp_path):
    kept = [f"query/0005_c1s1_9{end}" for end in (".JPG", ".jpg.jpg", ".png", ".tif")]
    clean = write_images(tmp_path / "clean", make_market_names() + kept)
    ignored = ["Thumbs.db", ".DS_Store", "._0005_c1.jpg", "__MACOSX/x.jpg", ".ipynb_checkpoints/0005_c1.jpg"]
    with_ignored = shutil.copytree(clean, tmp_path / "messy")
    touch_files(with_ignored, [f"{directory}{name}" for directory in ("", "query/") for name in ignored])
    assert len(load_dataset(clean).query) == 3 + len(kept)
    for source in (with_ignored, write_zip(with_ignored, tmp_path / "messy.zip")):
        assert list_rows(load_dataset(source)) == list_rows(load_dataset(clean))
        assert validate_dataset(load_dataset(source)) == ()


@pytest.mark.parametrize("parent", ["run2_c1", "0009_c3s1", "my data [2024] (été)", "train"])
def test_load_dataset_ignores_parent_directory_name(tmp_path, parent):
    plain, unusual = (touch_files(tmp_path / name / "crops", make_market_names()) for name in ("plain", parent))
    assert list_rows(load_dataset(unusual)) == list_rows(load_dataset(plain))


@pytest.mark.parametrize("source", ["market1501", "path"])
@pytest.mark.parametrize("split", DIRECTORIES.values())
@pytest.mark.parametrize("defect", ["empty", "misnamed"])
def test_load_dataset_rejects_empty_or_misnamed_split(tmp_path, source, split, defect):
    root = touch_files(tmp_path / "market1501", make_market_names())
    (root / split).rename(root / "oops")
    if defect == "empty":
        (root / split).mkdir()
    with pytest.raises(ValueError, match="Tried") as caught:
        load_dataset(root if source == "path" else source)
    assert str(root / split) in str(caught.value)


def test_load_dataset_parses_long_labels_and_names_unparsed_file(tmp_path):
    root = touch_files(
        tmp_path / "crops", [*make_market_names(), "query/12345_c12s1_0.jpg", "query/-1_c1s1_0.jpg"]
    )
    query = load_dataset(root).query
    assert query.identity.tolist() == [5, 6, 7, 12345] and query.camera.tolist() == [1, 1, 1, 12]
    touch_files(root, ["query/holiday.jpg"])
    with pytest.raises(ValueError, match=r"holiday\.jpg"):
        load_dataset(root)


@pytest.mark.slow
def test_load_dataset_splits_identically_in_another_process(tmp_path):
    identities = ["7", "007", "122", "bob", "NA", "Zoë", "=1+1", "a|b"] if os.name != "nt" else list("abcdefgh")
    root = write_images(
        tmp_path / "crops", [f"{identity}/{index}.jpg" for identity in identities for index in range(5)]
    )
    touch_files(root, ["notes.csv"])
    data = load_dataset(root)
    assert sorted({*data.train.identity} ^ {*data.gallery.identity}) == sorted(identities)
    assert count_matches(data).min() > 0 and len(list_rows(data)) == 40
    assert any("held out" in note for note in validate_dataset(data))

    code = (
        "import sys, vgosl; data = vgosl.load_dataset(sys.argv[1]);"
        "print(ascii(list(data.query.path)), 'torch' in sys.modules)"
    )
    env = os.environ | {"PYTHONHASHSEED": "123"}
    other = subprocess.run(
        [sys.executable, "-c", code, root], env=env, capture_output=True, text=True, check=True
    )
    assert other.stdout.strip() == f"{list(data.query.path)!a} False"


def test_load_dataset_samples_queries_from_test_directory(tmp_path):
    names = [
        f"{split}/{split}{identity}/{n}.jpg"
        for split in ("train", "test")
        for identity in "ab"
        for n in range(3)
    ]
    data = load_dataset(touch_files(tmp_path / "crops", names))
    assert (len(data.train), data.query.identity.tolist(), len(data.gallery)) == (6, ["testa", "testb"], 4)


@pytest.mark.slow
def test_load_dataset_writes_nothing_beside_images(tmp_path):
    root = write_images(tmp_path / "crops", make_market_names())
    archive = write_zip(root, tmp_path / "crops.zip")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    for source in (root, archive, f"{root}:simulated"):
        load_dataset(source).summary().plot()
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("trian/1_c1.jpg query/2_c1.jpg gallery/2_c2.jpg", "no train split"),
        ("my_train_set/1_c1.jpg query/2_c1.jpg gallery/2_c2.jpg", "no train split"),
        ("query/notes.txt gallery/2_c2.jpg", "no images. Tried: .*query"),
        ("query/-1_c1.jpg gallery/2_c2.jpg", "Every query image .* junk or unlabeled"),
        ("learn/1_c1.jpg learn/2_c1.jpg ask/3_c1.jpg", "is not one person"),
        ("day1/1_c1.jpg day1/2_c1.jpg day1/preview.png day2/3_c1.jpg", "day1 is not one person"),
        ("video1/track1/a.jpg video2/track1/a.jpg", "Cannot tell which directory is the identity"),
        ("ann/1.jpg 2.jpg", "these images are in none: 2.jpg"),
        ("monday/ann/1.jpg tuesday/ann/1.jpg", "Cannot tell which directory is the identity"),
        ("cam_a/person_0001/1.jpg cam_b/person_0001/1.jpg", "Cannot tell which directory is the identity"),
        ("cam1/1/a.jpg cam1/2/a.jpg cam1/3/a.jpg cam2/1/a.jpg", "Cannot tell which directory is the identity"),
        ("ann/day/track1/1.jpg bob/day/track1/1.jpg", "Cannot tell which directory is the identity"),
    ],
)
def test_load_dataset_rejects_ambiguous_layout(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(touch_files(tmp_path / "crops", names.split()))


def test_load_dataset_rejects_numbered_identities_in_video_directories(tmp_path):
    names = [f"video{video:02d}/{person}/frame.jpg" for video in range(1, 21) for person in range(1, 9)]
    with pytest.raises(ValueError, match=r"identity/tracklet or video/identity.* CSV"):
        load_dataset(touch_files(tmp_path / "crops", names))


@pytest.mark.parametrize(
    ("pattern", "has_note"),
    [
        ("{identity}/{index}/a.jpg", True),
        ("{identity}/walk{identity}{index}/a.jpg", True),
        ("{identity}/track{index}/a.jpg", False),
        ("{identity}/{index}/{identity}_c{index}.jpg", False),
    ],
)
def test_read_directory_notes_unconfirmed_tracklet_layout(tmp_path, pattern, has_note):
    names = [pattern.format(identity=identity, index=index) for identity in "567" for index in (1, 2)]
    rows = read_directory(touch_files(tmp_path / "crops", names))
    assert rows.table.identity.tolist() == list("556677")
    assert ["read as identity/tracklet" in note for note in rows.notes] == [True] * has_note


def test_read_directory_notes_discarded_cameras(tmp_path):
    root = touch_files(tmp_path / "crops", ["ann/1_c1.jpg", "ann/1_c2.jpg", "bob/2_c1.jpg"])
    rows = read_directory(root)
    assert rows.table.camera.tolist() == ["1", "2", "1"] and rows.notes == ()
    rows = read_directory(touch_files(root, ["ann/preview.png"]))
    (note,) = rows.notes
    assert set(rows.table.camera) == {""} and "cameras" in note and "ann/preview.png" in note


def test_load_dataset_without_splits_drops_mars_junk_and_keeps_distractors(tmp_path):
    identities = ["00-1", *(f"{number:04d}" for number in range(9))]
    names = [f"{x}/{x}C{index}T000{index}F001.jpg" for x in identities for index in (1, 2)]
    data = load_dataset(touch_files(tmp_path / "mars", names))
    assert {*data.train.identity, *data.query.identity} == set(identities[2:])
    assert data.gallery.identity.tolist().count("0000") == 2 and "00-1" not in set(data.gallery.identity)
    assert "Dropped junk images, with the identity 00-1: 2." in data.notes


def test_load_dataset_reads_test_set_beside_unused_directory(tmp_path):
    data = load_dataset(
        touch_files(tmp_path / "crops", ["Probe/ann/1.jpg", "Gallery/ann/2.jpg", "Extra/x.jpg"])
    )
    assert list_rows(data) == [("query", "1.jpg", "ann", None), ("gallery", "2.jpg", "ann", None)]
    assert data.notes == ("Images in Extra are not used.",)


@pytest.mark.parametrize("tracklet", ["{:04d}", "T{:04d}", "tracklet_{}"])
def test_load_dataset_reads_identity_and_tracklet_directories(tmp_path, tracklet):
    names = [
        f"{name}/{tracklet.format(index)}/{frame}.jpg"
        for name in "abcd"
        for index in (1, 2)
        for frame in (1, 2, 3)
    ]
    data = load_dataset(write_images(tmp_path / "crops", names))
    rows = pd.concat([data.train, data.query, data.gallery])
    assert rows.identity.tolist() == [Path(path).parts[-3] for path in rows.path]
    assert (
        rows.groupby("tracklet").path.agg(lambda paths: len({Path(x).parent for x in paths})).tolist()
        == [1] * 8
    )
    assert count_matches(data).tolist() == [3] * len(data.query)  # the other tracklet


def test_load_dataset_reads_mars_as_distributed(tmp_path):
    splits = {"0001": "train", "0003": "train", "0002": "test", "0000": "test", "00-1": "test"}
    names = [
        f"bbox_{split}/{identity}/{identity}C{index}T000{index}F00{frame}.jpg"
        for (identity, split), index, frame in product(splits.items(), (1, 2), (1, 2))
    ]
    data = load_dataset(touch_files(tmp_path / "mars", names))
    assert (len(data.train), data.train.tracklet.nunique(), set(data.train.camera)) == (8, 4, {1, 2})
    assert data.query.identity.tolist() == ["0002"] * 2
    assert data.gallery.identity.tolist() == ["0000"] * 4 + ["0002"] * 2
