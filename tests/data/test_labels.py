"""Labels mean the same in every layout."""

import unicodedata
from pathlib import Path
from random import Random

import pandas as pd
import pytest
from dataset_helpers import (
    DIRECTORIES,
    count_matches,
    list_rows,
    touch_files,
    write_csv,
    write_tracker_crops,
    write_zip,
)

from vgosl.data.dataset import SPLITS, validate_dataset
from vgosl.data.labels import classify_label
from vgosl.data.loading import load_dataset


def sample_records(rng, has_splits):
    "Return (file name, identity, camera, split) records with every kind of marker."
    identities = [f"{number:04d}" for number in rng.sample(range(1, 3000), rng.randint(8, 14))]
    records = []
    for index, identity in enumerate([*identities, "0000", rng.choice(["-1", "00-1"]), "unknown"]):
        for image_index in range(rng.randint(3, 6)):
            camera = rng.choice([1, 2, 12])
            split = (
                "train" if index < 4 else "query" if image_index == 0 and identity in identities else "gallery"
            )
            name = f"{identity}_c{camera}s1_{image_index}.jpg"
            records.append((name, identity, camera, split if has_splits else ""))
    return records


def write_layouts(root, records, rng):
    "Write `records` in each supported layout, and yield its path."
    has_splits = bool(records[0][3])
    veri = {"train": "image_train", "query": "image_query", "gallery": "image_test"}
    for index, names in enumerate([{}, DIRECTORIES, veri] if has_splits else [{}]):
        for nested in (False, True):
            paths = [
                Path(names.get(x, x), identity if nested else "", name).as_posix()
                for name, identity, _, x in records
            ]
            yield touch_files(root / f"layout{index}{nested}", paths)
    yield write_zip(root / "layout0True", root / "crops.zip")
    images = touch_files(root / "images", [record[0] for record in records])
    write_csv(images / "labels.csv", "path,identity,camera,split", rng.sample(records, len(records)))
    yield images
    unpadded = [(name, int(x) if x.isdigit() else x, camera, split) for name, x, camera, split in records]
    yield write_csv(images / "unpadded.txt", "path,identity,camera,split", unpadded)
    if has_splits:
        flags = {
            "train": ("train", "", ""),
            "query": ("validation", True, False),
            "gallery": ("validation", False, True),
        }
        header = "path,label,camera,split,is_query,is_gallery"
        yield write_csv(images / "df.txt", header, [(*record[:3], *flags[record[3]]) for record in records])
        layout = "\n".join(f"{split} = {{ folders = ['{split}'] }}" for split in SPLITS)
        manifest = root / "layout0False/layout.toml"
        manifest.write_text(
            f"format = 1\npattern = '(?P<identity>[^_]+)_c(?P<camera>\\d+)'\n[[layouts]]\n{layout}"
        )
        yield manifest


@pytest.mark.parametrize("has_splits", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_load_dataset_gives_same_rows_in_every_layout(tmp_path, seed, has_splits):
    rng = Random(seed)
    records = sample_records(rng, has_splits)
    expected = {name: (int(x), camera, split) for name, x, camera, split in records if x.isdigit()}
    junk_count = sum("-1" in record[1] for record in records)
    results = set()
    for source in write_layouts(tmp_path, records, rng):
        data = load_dataset(source)
        rows = sorted(
            (name, int(identity), int(camera), split) for split, name, identity, camera in list_rows(data)
        )
        results.add(tuple(rows))
        assert [row[0] for row in rows] == sorted(expected)
        for name, identity, camera, split in rows:
            assert (identity, camera, split if has_splits else "") == expected[name]
            assert identity != 0 or split == "gallery"
        assert any("junk" in note and note.endswith(f": {junk_count}.") for note in data.notes)
    assert len(results) == 1


@pytest.mark.parametrize("marker", ["unknown", "Unlabelled", "_unlabeled", "junk", "-1"])
@pytest.mark.parametrize("separator", ["/", "_c1_"])
def test_load_dataset_drops_marker_directory(tmp_path, marker, separator):
    names = [f"{identity}{separator}{index}.jpg" for identity in range(1, 5) for index in range(2)]
    root = touch_files(tmp_path / "crops", names)
    expected = list_rows(load_dataset(root))
    data = load_dataset(touch_files(root, [f"{marker}/{x}" for x in ("8_c1.jpg", "9_c1.jpg", "a/b/c.jpg")]))
    assert list_rows(data) == expected and f"{marker}: 3." in data.notes[0]


def test_load_dataset_drops_junk_numbered_per_video(tmp_path):
    records = [(f"{index}.jpg", index % 4 - 1, index % 3) for index in range(24)]
    touch_files(tmp_path, [record[0] for record in records])
    data = load_dataset(write_csv(tmp_path / "labels.csv", "path,identity_in_video,video", records))
    assert {row[2] for row in list_rows(data)} == {f"{video}/{x}" for video in range(3) for x in range(3)}


def test_load_dataset_keeps_zero_as_identity_where_splits_use_it(tmp_path):
    data = load_dataset(touch_files(tmp_path / "crops", ["query/0000_c1.jpg", "gallery/0000_c2.jpg"]))
    assert data.query.identity.tolist() == [0] and data.notes == ()


def test_load_dataset_merges_unicode_forms(tmp_path):
    labels = [f"Zoë {index}" for index in range(12)]
    results = []
    for forms in (("NFC", "NFC"), ("NFD", "NFD"), ("NFC", "NFD")):
        records = [
            (f"{x[4:]}_{index}.jpg", unicodedata.normalize(form, x))
            for x in labels
            for index, form in enumerate(forms)
        ]
        touch_files(tmp_path, [record[0] for record in records])
        results.append(list_rows(load_dataset(write_csv(tmp_path / "labels.csv", "path,identity", records))))
    assert results[0] == results[1] == results[2] and {row[2] for row in results[0]} == set(labels)


def test_load_dataset_notes_similar_labels(tmp_path):
    touch_files(tmp_path, ["a.jpg", "b.jpg"])
    records = [("a.jpg", "Bob", "1", "query"), ("b.jpg", "bob", "1.0", "gallery")]
    data = load_dataset(write_csv(tmp_path / "labels.csv", "path,identity,camera,split", records))
    assert [note.partition(": ")[2] for note in data.notes] == ["Bob, bob.", "1, 1.0."]


def test_load_dataset_keeps_tracklets_undivided_and_scopes_identities_by_video(tmp_path):
    records = write_tracker_crops(tmp_path)
    for column, identities in [("identity_in_video", 8), ("identity", 4)]:
        data = load_dataset(write_csv(tmp_path / "tracks.csv", f"path,{column},video,tracklet", records))
        rows = pd.concat([getattr(data, split).assign(split=split) for split in SPLITS])
        assert (rows.identity.nunique(), rows.tracklet.nunique()) == (identities, 16)
        assert rows.groupby("tracklet").split.nunique().max() == 1 and count_matches(data).min() > 0
        notes = " ".join(validate_dataset(data))
        assert "inflated" not in notes and ("identity_in_video" in notes) == (identities == 4)


def test_load_dataset_separates_tracklets_numbered_per_identity(tmp_path):
    records = [(f"{identity}{n}.jpg", identity, n) for identity in "abcd" for n in (1, 2)]
    touch_files(tmp_path, [record[0] for record in records])
    data = load_dataset(write_csv(tmp_path / "tracks.csv", "path,identity,tracklet", records))
    assert len({*data.train.tracklet, *data.query.tracklet, *data.gallery.tracklet}) == 8


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        ("-1 −1 －１ -1.0 -1E+00 (1) 1- 00-1 Junk", "junk"),
        ("Unknown UNLABELLED n/a #N/A #DIV/0! #NAME? NaN nan ?", "unlabeled"),
        ("0 1 -2 -10 11- NA None Nan unknown_1 #1", "person"),
    ],
)
def test_classify_label_recognizes_spreadsheet_spellings(labels, kind):
    assert {label: classify_label(label) for label in labels.split()} == dict.fromkeys(labels.split(), kind)


def test_load_dataset_notes_identities_rounded_by_spreadsheet(tmp_path):
    touch_files(tmp_path, ["a.jpg", "b.jpg"])
    records = [("a.jpg", "1.23457E+11", "query"), ("b.jpg", "1.23457E+11", "gallery")]
    data = load_dataset(write_csv(tmp_path / "labels.csv", "path,identity,split", records))
    assert "rounded several identities to each of 1.23457E+11" in data.notes[0]
