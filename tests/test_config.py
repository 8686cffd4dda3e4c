"""Validation, serialization and resolution of configs."""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest

from vgosl.config import Config, Weight, layered
from vgosl.methods.registry import configure

RECIPE_FIELDS = ("triplet_warmup", "camera_dropout", "gate_lr", "test_after_neck")


class Blurred:
    @dataclasses.dataclass
    class Options:
        radius: Weight = 1.0


def test_options_are_frozen_and_picklable():
    options = layered(Blurred, {}, {"radius": 2}).options
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.radius = 3
    assert pickle.loads(pickle.dumps(options)) == options


def test_config_round_trips_through_json():
    config = layered(Blurred, {}, {"radius": 2, "image_size": [128, 64]})
    assert Config.from_json(config.to_json()) == Config.from_json(config.to_json(), Blurred) == config


def test_to_json_omits_parent_directories():
    assert Config(dataset=Path("/home/someone/crops"), seed=np.int64(2)).to_json()["dataset"] == "crops"


def test_config_rejects_reversed_triplet_warmup():
    with pytest.raises(ValueError, match="start <= end"):
        Config(triplet_warmup=(0.6, 0.3))


def test_paper_profile_has_the_published_recipe():
    config = configure(profile="paper")
    assert (config.dataset, config.stride, config.epochs) == ("occluded_duke", 12, 120)
    assert (config.lr, config.batch_identities) == (0.008, 8)
    assert (config.options.visibility_weight, config.options.consistency_weight) == (1.3, 0)


@pytest.mark.parametrize("profile", ["paper", "released"])
@pytest.mark.parametrize("method", ["baseline", "vgosl", "spt", "dpm"])
def test_full_profiles_omit_the_small_recipe(method, profile):
    config = configure(method, profile=profile)
    assert [getattr(config, name) for name in RECIPE_FIELDS] == [(0, 0), 0, 1, False]


@pytest.mark.parametrize("profile", ["demo", "cpu"])
def test_small_recipe_is_the_same_for_the_papers_methods(profile):
    methods = ["baseline", "vgosl", "spt-baseline", "spt", "dpm", "dpm-spt"]
    configs = [configure(method, profile=profile) for method in methods]
    fields = (*RECIPE_FIELDS, "lr", "head_lr", "epochs", "depth", "sampler")
    assert len({tuple(getattr(config, name) for name in fields) for config in configs}) == 1


def test_recipes_depend_on_the_benchmark():
    assert configure(profile="released", dataset="market1501").epochs == 300
    assert configure(method="spt", profile="paper", benchmark="occluded_reid").options.budget == 0.5
    for benchmark, expected in {"occluded_duke": (11, 150, 0.5), "occluded_reid": (12, 50, 0.3)}.items():
        config = configure(method="dpm-spt", profile="released", benchmark=benchmark)
        assert (config.stride, config.epochs, config.options.arc_margin) == expected


def test_dataset_is_its_own_test_set():
    assert configure(dataset="my/crops", device="cpu").tests == ("my/crops",)
    assert configure(profile="demo", dataset="market1501").tests == ("market1501",)


def test_default_method_is_vgosl_for_benchmarks_and_full_profiles():
    assert configure(profile="paper", dataset="my/crops").method == "vgosl"
    assert configure(dataset="msmt17").method == "vgosl"


def test_configure_suggests_the_nearest_name():
    with pytest.raises(ValueError, match="Did you mean 'paper'"):
        configure(profile="papers")
    with pytest.raises(ValueError, match="Did you mean 'vgosl'"):
        configure("vgols")
