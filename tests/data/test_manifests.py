"""Benchmarks, with synthetic file names in the real patterns and counts."""

import shutil
from dataclasses import replace
from pathlib import Path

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
    SPLITS,
    DatasetNotFoundError,
    validate_dataset,
)
from vgosl.data.loading import load_dataset
from vgosl.data.manifests import manifests, read_manifest


@pytest.fixture(autouse=True)
def data_root(tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_DATA_ROOT", str(tmp_path))


PARTIAL = [
    f"{kind}_body_images/{identity:03d}_{index:03d}.jpg"
    for kind in ("partial", "occluded", "whole")
    for identity in range(1, 61)
    for index in range(1, 6)
]


@pytest.mark.parametrize(
    "location",
    ["Partial-REID_Dataset", "partial_reid", "PartialREID", "partial-reid/Partial-REID_Dataset", "zip"],
)
def test_load_dataset_finds_benchmark_under_any_name(tmp_path, location):
    if location == "zip":
        path = write_zip(
            touch_files(tmp_path / "download/Partial_REID", PARTIAL), tmp_path / "Partial-REID_Dataset.zip"
        )
    else:
        path = touch_files(tmp_path / location, PARTIAL)
    expected = [
        (split, f"{identity:03d}_{index:03d}.jpg", identity, None)
        for split in ("query", "gallery")
        for identity in range(1, 61)
        for index in range(1, 6)
    ]
    for source, kind in [("partial_reid", "partial"), (path, "partial"), ("partial_reid:occluded", "occluded")]:
        data = load_dataset(source)
        assert list_rows(data) == expected
        assert data.official and Path(data.query.path[0]).parent.name == f"{kind}_body_images"


@pytest.mark.parametrize("name", ["{0:03d}/{0:03d}_{1:02d}.tif", "{0:03d}_{1:02d}.jpg"])
def test_load_dataset_reads_occluded_reid_nested_or_flat(tmp_path, name):
    names = [name.format(identity, index) for identity in range(1, 201) for index in range(1, 6)]
    for kind in ("occluded", "whole"):
        touch_files(tmp_path / f"Occluded_REID/{kind}_body_images", names)
    data = load_dataset("occluded_reid")
    assert data.query.identity.tolist() == data.gallery.identity.tolist() == sorted([*range(1, 201)] * 5)


@pytest.mark.slow
def test_load_dataset_reads_occluded_duke_lists_and_rejects_wrong_counts(tmp_path):
    def make_names(count, first, identities):
        return [f"{first + n % identities:04d}_c{1 + n % 8}_f{first:04d}{n:05d}.jpg" for n in range(count)]

    duke = {
        "train": make_names(16522, 1, 702),
        "query": make_names(2228, 1000, 702),
        "gallery": make_names(17661, 1000, 1110),
    }
    duke["query"] = [name.replace("_f", "_f9") for name in duke["query"]]
    root = tmp_path / "dukemtmc-reid/DukeMTMC-reID"
    for split, directory in DIRECTORIES.items():
        touch_files(root / directory, duke[split])
    assert load_dataset("dukemtmc_reid").official
    with pytest.raises(DatasetNotFoundError, match=r"github\.com/lightas"):
        load_dataset("occluded_duke")

    gallery_queries = [name for name in duke["gallery"] if int(name[:4]) < 1519][:1870]
    lists = duke | {"train": duke["train"][:15618], "query": duke["query"][:340] + gallery_queries}
    (tmp_path / "Occluded_Duke").mkdir()
    for split, listed in lists.items():
        (tmp_path / f"Occluded_Duke/{split}.list").write_text("\r\n".join(listed), newline="")
    data = load_dataset("occluded_duke")
    assert [name for _, name, _, _ in list_rows(data)] == [name for x in SPLITS for name in sorted(lists[x])]
    assert len(set(data.query.path) & set(data.gallery.path)) == 1870
    assert data.query.path.str.startswith(str(root)).all() and "queries_in_gallery" in data.expected

    shutil.rmtree(tmp_path / "Occluded_Duke")
    root.rename(tmp_path / "Occluded_Duke")
    with pytest.raises(ValueError, match="train has 16,522 images, expected 15,618"):
        load_dataset("occluded_duke")
    assert len(load_dataset(tmp_path / "Occluded_Duke").train) == 16522


@pytest.mark.parametrize(
    ("version", "train", "test"), [("V1", "train", "test"), ("V2", "mask_train_v2", "mask_test_v2")]
)
def test_load_dataset_reports_msmt17_version_and_separates_its_test_identities(tmp_path, version, train, test):
    root = tmp_path / "msmt17" / f"MSMT17_{version}"
    for n, (split, directory) in enumerate(
        {"train": train, "val": train, "query": test, "gallery": test}.items()
    ):
        names = [
            f"{identity:04d}/{identity:04d}_00{n}_{12 + n}_0303noon_0006_2_ex.jpg" for identity in range(3)
        ]
        write_images(root / directory, names)
        (root / f"list_{split}.txt").write_text("".join(f"{name} {int(name[:4])}\n" for name in names))
    with pytest.raises(ValueError, match="train has 6 images, expected 32,621"):
        load_dataset("msmt17")
    data = load_dataset(root)
    assert not data.official and data.train.camera.tolist() == [12, 13] * 3
    version_note, unchecked = validate_dataset(data)
    assert version in version_note and "shared_identities" in unchecked

    own = load_dataset(write_images(tmp_path / "own", make_market_names()))
    validate_dataset(load_dataset([data, own]))
    leaky = replace(own, train=own.train.replace({"identity": {1: 5}}))
    with pytest.raises(ValueError, match=r"both training and test \(1\): own/5"):
        validate_dataset(load_dataset([data, leaky]))

    Path(data.gallery.path[0]).unlink()
    with pytest.raises(ValueError, match=r"list_gallery\.txt are not in .*0000_003_15"):
        load_dataset(root)


@pytest.mark.parametrize("name", manifests())
def test_load_dataset_names_source_of_missing_benchmark(name):
    with pytest.raises(DatasetNotFoundError) as caught:
        load_dataset(name)
    assert manifests()[name].source in str(caught.value) and manifests()[name].terms in str(caught.value)
    assert ("withdrawn" in str(caught.value)) == ("duke" in name)


def test_load_dataset_reads_manifest_by_path(tmp_path):
    directory = write_images(
        tmp_path / "campus", [f"{side}/p{identity}.png" for side in ("ask", "all") for identity in (1, 2)]
    )
    (directory / "layout.toml").write_text(
        "format = 1\npattern = 'p(?P<identity>\\d+)'\n"
        "[[layouts]]\nquery = { folders = ['ask'] }\ngallery = { folders = ['ask', 'all'] }"
    )
    data = load_dataset(directory / "layout.toml")
    assert len(data.gallery) == 4 and count_matches(data).tolist() == [1, 1]


MANIFEST = r"""
format = 1
pattern = 'cam(?P<camera>\d+)-person(?P<identity>\d+)'

[[layouts]]
query = { folders = ["probes"] }
gallery = { folders = ["references"] }
"""


@pytest.mark.parametrize(
    ("valid", "invalid", "message"),
    [
        ("gallery =", "galery =", "Did you mean 'gallery'"),
        ('{ folders = ["probes"]', '{ folder = ["probes"]', "Did you mean 'folders'"),
        ("pattern =", "patern =", "Did you mean 'pattern'"),
        ('["probes"]', '"probes"', "query.folders: Input should be a valid list, not 'probes'"),
        ("format = 1", "format = 2", "format: Input should be 1, not 2"),
        ("format = 1", "format = 1\nexpected = ['leaked_file']", "Did you mean 'leaked_files'"),
        ("format = 1", "format = 1\ncounts.query.images = '3'", "counts.query.images: .* integer"),
        ("<identity>", "<id>", "identity group"),
        ("<identity>", "<identity>(", "unterminated subpattern"),
        ('query = { folders = ["probes"] }', "", "no folders for query"),
    ],
)
def test_read_manifest_names_invalid_key_or_value(tmp_path, valid, invalid, message):
    file = tmp_path / "campus.toml"
    file.write_text(MANIFEST)
    assert read_manifest(file).layouts[0].splits["query"].folders == ["probes"]
    file.write_text(MANIFEST.replace(valid, invalid))
    with pytest.raises(ValueError, match=message):
        read_manifest(file)
