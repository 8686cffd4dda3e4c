"""Calibrated thresholds for single and pooled vectors, and their use in `compare`."""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist

import vgosl
from vgosl.errors import FormatVersionError
from vgosl.inference.calibration import Calibration, calibrate_kinds, embed_test_images, iter_pairs
from vgosl.retrieval.distances import Embeddings, Euclidean
from vgosl.retrieval.verification import LabeledVectors

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data():
    return vgosl.load_dataset("demo")


@pytest.fixture(scope="module")
def calibrated_model(data):
    torch.manual_seed(0)
    model = vgosl.create_model(
        "baseline", cameras=4, backbone="test_vit", pretrained=False, depth=2, precision="float32"
    )
    vgosl.calibrate(model, data, false_match_rate=0.02)
    return model


@pytest.fixture
def model(calibrated_model):
    record = calibrated_model.calibration
    yield calibrated_model
    calibrated_model.calibration = record


def simulate_images(rng, identity_count, camera_count, tracklet_length):
    "Sum a constant, a low-rank identity term, a tracklet term and image noise. An identity's first tracklet queries."
    identities = rng.standard_normal((identity_count, 1, 1, 96)) * (np.arange(96) < 12) * 2.5
    cameras = 0.2 * rng.standard_normal((identity_count, camera_count, 1, 96))
    vectors = (
        1 + identities + cameras + rng.standard_normal((identity_count, camera_count, tracklet_length, 96))
    )
    vectors = (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).reshape(-1, 96)
    tracklets = np.arange(len(vectors)) // tracklet_length
    labels = {
        "identity": tracklets // camera_count,
        "tracklet": tracklets,
        "is_query": tracklets % camera_count == 0,
    }
    return LabeledVectors(Embeddings(vectors, Euclidean()), pd.DataFrame(labels))


def test_search_thresholds_hold_for_any_pool_size():
    rng = np.random.default_rng(0)
    kinds = calibrate_kinds(simulate_images(rng, 200, 2, 3), simulate_images(rng, 20, 2, 3), 0.01, 0.05)
    calibration = Calibration("simulated", 200, 0.01, 0.05, kinds)
    sides = {}
    for size in (1, 2, 8, 64):
        images = simulate_images(rng, 1200, 1, size)
        sides[size] = images.vectors.pool(images.labels.identity)
    rates = {}
    for query_size, queries in sides.items():
        for gallery_size, gallery in sides.items():
            nearest = cdist(queries[:600], gallery[600:]).reshape(600, 6, 100).min(2)  # six galleries of 100
            threshold = calibration.get_search_threshold(100, query_size > 1, gallery_size > 1)
            rates[query_size, gallery_size] = (nearest <= threshold).mean()
    assert max(rates.values()) <= 0.05 and min(rates[1, 1], rates[1, 64], rates[64, 1], rates[64, 64]) > 0.005
    assert (
        nearest <= calibration.get_search_threshold(100)
    ).mean() > 0.5  # the single-image threshold would fail


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"false_match_rate": 5}, ValueError, "fraction between 0 and 1"),
        ({"false_alarm_rate": 0.05}, ValueError, "too few for false_alarm_rate"),
        ({"cameras": [1, 2]}, TypeError, "True or False"),
    ],
)
def test_calibrate_rejects_invalid_argument_and_keeps_calibration(model, data, arguments, error, message):
    record = model.calibration
    with pytest.raises(error, match=message):
        vgosl.calibrate(model, data, **arguments)
    assert model.calibration is record


def test_calibrate_rejects_too_few_identities(model, data):
    with pytest.raises(ValueError, match="Label more identities"):
        vgosl.calibrate(model, replace(data, query=data.query[:6]))


def assign_test_columns(data, **columns):
    return replace(data, **{split: getattr(data, split).assign(**columns) for split in ("query", "gallery")})


def test_calibrate_embeds_with_cameras_on_request(model, data):
    threshold = Calibration.from_model(model).threshold
    calibration = vgosl.calibrate(model, data, 0.02, cameras=True)
    assert calibration.cameras and calibration.threshold != threshold
    with pytest.raises(ValueError, match="Its cameras are"):
        vgosl.calibrate(model, assign_test_columns(data, camera=lambda x: x.camera + 10), cameras=True)


def test_search_threshold_decreases_with_size_and_pooling(model):
    calibration = Calibration.from_model(model)
    limits = [calibration.get_search_threshold(size) for size in (1, 10, 100, 400)]
    assert limits == sorted(limits, reverse=True) and calibration.get_search_threshold(10_000) is None
    assert (
        calibration.get_search_threshold(10, True, True)
        < calibration.get_search_threshold(10, False, True)
        < limits[1]
    )


def test_calibration_survives_save_and_load(model, tmp_path):
    vgosl.save_model(model, tmp_path / "model.safetensors")
    loaded = Calibration.from_model(vgosl.load_model(tmp_path / "model.safetensors"))
    assert {"format": 2, **asdict(loaded)} == model.calibration


def test_cameras_and_tracklets_select_genuine_pairs_only(model, data):
    identities = data.query.identity.unique()[:5]
    data = replace(
        data,
        **{
            x: getattr(data, x).query("identity in @identities", local_dict={"identities": identities})
            for x in ("query", "gallery")
        },
    )
    camera_free = assign_test_columns(data, camera=None)
    tracked = assign_test_columns(camera_free, tracklet=lambda x: x.identity * 10 + x.index % 2)
    plain, free, by_tracklet = (
        dict(iter_pairs(embed_test_images(model, each), ["tracklet"]))["single-single"]
        for each in (data, camera_free, tracked)
    )
    assert np.array_equal(plain.bin_distances, free.bin_distances) and max(map(len, plain.genuine)) < 6
    assert set(map(len, free.genuine)) == {6} and set(map(len, by_tracklet.genuine)) == {3}


def test_compare_selects_threshold_by_kind(model, data):
    kinds, single = Calibration.from_model(model).kinds, model.embed(data.query.path[0])
    pooled = model.embed(data.gallery.path[:3], pool=True)
    for a, b, flags, kind in [
        (single, single, None, "single-single"),
        (pooled, single, None, "pooled-single"),
        (single, pooled, None, "single-pooled"),
        (pooled, pooled, None, "pooled-pooled"),
        (single, np.asarray(single), None, "single-pooled"),
        (np.asarray(pooled), np.asarray(single), (True, False), "pooled-single"),
    ]:
        assert vgosl.compare(model, a, b, pooled=flags).threshold == kinds[kind].threshold


def test_format_1_calibration_gives_no_decision_for_pooled_vectors(release_artifacts):
    model, paths = (
        vgosl.load_model(release_artifacts.directory / "vgosl.safetensors"),
        release_artifacts.query_paths,
    )
    assert vgosl.compare(model, paths[0], paths[1]).threshold == model.calibration["threshold"]
    assert Calibration.from_model(model).get_search_threshold(1, pooled_gallery=True) is None
    with pytest.raises(ValueError, match="no threshold"):
        bool(vgosl.compare(model, paths[0], model.embed(paths[:2], pool=True)))


@pytest.mark.parametrize(("cameras", "expected"), [(2, [2, 2]), ((1, 3), [1, 3]), ((12, 3), [None, 3])])
def test_compare_embeds_with_cameras(model, data, cameras, expected):
    vectors = model.embed(paths := list(data.query.path[:2]), expected)
    distance = vgosl.compare(model, *paths, cameras=cameras).distance
    assert distance == pytest.approx(np.linalg.norm(vectors[0] - vectors[1]), abs=1e-5)


@pytest.mark.parametrize(
    ("cameras", "message"), [("cam1", "Its cameras are"), ([1, 2, 3], "one for each, not 3")]
)
def test_compare_rejects_invalid_cameras(model, data, cameras, message):
    with pytest.raises(ValueError, match=message):
        vgosl.compare(model, *data.query.path[:2], cameras=cameras)


def test_compare_rejects_several_images(model, data):
    with pytest.raises(ValueError, match="not 2 and 1"):
        vgosl.compare(model, list(data.query.path[:2]), data.query.path[0])


def test_uncalibrated_comparison_has_no_truth_value(model, data):
    model.calibration = None
    with pytest.raises(ValueError, match=r"Run vgosl\.calibrate"):
        bool(vgosl.compare(model, *data.query.path[:2]))


def test_newer_calibration_format_is_rejected(model, data):
    model.calibration = {"format": 3}
    with pytest.raises(FormatVersionError, match="has format 3"):
        vgosl.compare(model, *data.query.path[:2])
