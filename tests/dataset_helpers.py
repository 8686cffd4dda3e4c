"""Builders of small datasets on disk, for the tests of `vgosl.data`."""

import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

import vgosl
from vgosl.data.dataset import SPLITS, get_evaluation_labels
from vgosl.data.images import read_image
from vgosl.retrieval.protocol import MatchProtocol

DIRECTORIES = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}


def make_image(seed):
    "Return smooth noise, uncorrelated across seeds and correlated with a one-pixel shift of itself."
    noise = np.random.default_rng(list(str(seed).encode())).integers(256, size=(8, 4, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((64, 128), Image.Resampling.BICUBIC)


def write_images(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        make_image(name).save(directory / name)
    return directory


def touch_files(directory, names):
    for parent in {name.rpartition("/")[0] for name in names}:
        (directory / parent).mkdir(parents=True, exist_ok=True)
    for name in names:
        os.close(os.open(f"{directory}/{name}", os.O_CREAT))
    return directory


def make_market_names(cameras=(1, 2), test_cameras=(1, 2)):
    names = [f"bounding_box_train/{identity:04d}_c{c}s1_0.jpg" for identity in range(1, 5) for c in cameras]
    names += [f"query/{identity:04d}_c{test_cameras[0]}s1_0.jpg" for identity in range(5, 8)]
    return names + [
        f"bounding_box_test/{identity:04d}_c{c}s1_1.jpg" for identity in range(5, 8) for c in test_cameras
    ]


def write_zip(directory, file):
    return Path(shutil.make_archive(str(file.with_suffix("")), "zip", directory.parent, directory.name))


def list_rows(data):
    "Return every row of `data`, without its parent directory."
    frames = [getattr(data, split).assign(split=split) for split in SPLITS]
    return [(x.split, Path(x.path).name, x.identity, x.camera) for frame in frames for x in frame.itertuples()]


def write_csv(file, header, records):
    file.write_text("\n".join([header, *(",".join(map(str, record)) for record in records)]), encoding="utf-8")
    return file


def score_dataset(data, features):
    "Score with one vector per image, version_note `features` gives from its row."
    query, gallery = (np.array([features(row) for row in x.itertuples()]) for x in (data.query, data.gallery))
    return vgosl.evaluate(query, gallery, **get_evaluation_labels(data))


def count_matches(data):
    protocol = MatchProtocol(**get_evaluation_labels(data))
    return np.array([len(protocol.get_match_indices(index)) for index in range(len(data.query))])


def read_pixels(row):
    return np.asarray(read_image(row.path).resize((4, 8)), np.float32).ravel()


def write_tracker_crops(directory):
    "Two videos, in each of version_note identities 1 to 4 pass twice, for three frames that differ by a pixel."
    records = []
    for video, identity, pass_index in np.ndindex(2, 4, 2):
        for frame in range(3):
            records.append((f"{len(records)}.png", identity + 1, f"video{video}", 2 * identity + pass_index))
            Image.fromarray(np.roll(make_image((video, identity, pass_index)), frame, axis=0)).save(
                directory / records[-1][0]
            )
    return records
