"""The demo dataset and simulated occlusion."""

from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest
from dataset_helpers import count_matches
from PIL import Image

from vgosl.data.dataset import Dataset, make_split_frame
from vgosl.data.loading import load_dataset
from vgosl.data.synthetic.dataset import _plan_images
from vgosl.data.synthetic.occluders import add_simulated_occlusion
from vgosl.data.synthetic.people import Person
from vgosl.data.synthetic.scenes import render_image


def test_demo_image_equals_rendering_of_its_seed():
    row = load_dataset("demo").train.iloc[0]
    image, _ = render_image(
        Person.random(Random(1)), row.camera, _plan_images().kind[0], Random(Path(row.path).name)
    )
    assert np.array_equal(image, Image.open(row.path))


def test_unknown_image_kind_suggests_nearest_name():
    with pytest.raises(ValueError, match="Did you mean 'partial'"):
        load_dataset("demo:partal")
    with pytest.raises(ValueError, match="Did you mean 'occluded'"):
        render_image(Person.random(Random(1)), 1, "ocluded", Random(0))


@pytest.fixture
def data(tmp_path):
    paths = [str(tmp_path / f"{index}.jpg") for index in range(3)]
    for path, mode, size in zip(paths, ("L", "CMYK", "RGB"), [(37, 91), (300, 200), (1, 1)], strict=True):
        Image.new(mode, size, "gray").save(path)
    gallery = make_split_frame(paths, ["ann", "ann", "bob"])
    return Dataset("own", make_split_frame(), gallery.set_axis([9, 4, 7]), gallery)


def test_add_simulated_occlusion_keeps_sizes_and_follows_file_changes(data):
    query = add_simulated_occlusion(data).query
    assert [Image.open(path).size for path in query.path] == [(37, 91), (300, 200), (1, 1)]
    assert add_simulated_occlusion(data).query.equals(query)
    Image.new("RGB", (20, 40)).save(data.query.path.iloc[0])
    assert Image.open(add_simulated_occlusion(data).query.path.iloc[0]).size == (20, 40)


def test_add_simulated_occlusion_does_not_match_query_to_its_original(data):
    assert count_matches(add_simulated_occlusion(data)).tolist() == [1, 1, 0]


def test_add_simulated_occlusion_rejects_dataset_without_queries(data):
    with pytest.raises(ValueError, match="own has no queries"):
        add_simulated_occlusion(replace(data, query=make_split_frame()))
