"""Camera modes, the impostor distance and train-test leakage in `score`."""

import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import vgosl
from vgosl.data.cache import hash_split
from vgosl.data.splits import hold_out_identities
from vgosl.inference.evaluation import Evaluator
from vgosl.inference.leakage import encode_image_digests, recover_training_digests

OVERRIDES = {"backbone": "test_vit", "pretrained": False, "depth": 2, "profile": "demo"}


@pytest.fixture(scope="module")
def data():
    data = vgosl.load_dataset("demo")
    return replace(data, query=data.query[:12], gallery=data.gallery[:36])


@pytest.fixture
def model(data):
    model = vgosl.create_model("baseline", cameras=4, **OVERRIDES)
    model.trained_on, model.training_digests = (hash_split(data.train),), encode_image_digests(data.train.path)
    return model


@pytest.fixture
def renamed_training_directory(data, tmp_path):
    "Training images under other paths and labels, without cameras."
    for index, row in enumerate(data.train[:96].itertuples()):
        (directory := tmp_path / "crops" / f"person{row.identity}").mkdir(parents=True, exist_ok=True)
        shutil.copy(row.path, directory / f"{index}.png")
    return tmp_path / "crops"


def test_evaluator_embeds_shared_gallery_once_per_camera_mode(model, data):
    evaluator = Evaluator(model)
    with patch.object(model, "embed", wraps=model.embed) as embed:
        evaluator(data), evaluator(replace(data, query=data.query[:5]))
    assert sorted(len(call.args[0]) for call in embed.call_args_list) == [5, 5, 12, 12, 36, 36]


def test_median_impostor_distance_matches_scipy(model, data):
    distances = cdist(model.embed(data.query.path), model.embed(data.gallery.path), "cosine")
    expected = np.median(distances[data.query[["identity"]].values != data.gallery.identity.values])
    assert vgosl.score(model, data).without_cameras.median_impostor_distance == pytest.approx(
        expected, abs=1e-4
    )


def test_score_accepts_test_cameras_that_training_did_not_see(model, data):
    unseen = replace(
        data, **{split: getattr(data, split).eval("camera = camera + 10") for split in ("query", "gallery")}
    )
    scores = vgosl.score(model, unseen)
    assert np.array_equal(scores.ap, scores.without_cameras.ap, equal_nan=True)


@pytest.mark.parametrize("function", [vgosl.score, vgosl.calibrate])
@pytest.mark.parametrize("has_digests", [True, False])
def test_renamed_training_images_are_rejected(
    model, renamed_training_directory, tmp_path, function, has_digests
):
    if has_digests:
        model.trained_on = ()  # the training split cannot be found
    else:
        model.training_digests = ""
    vgosl.save_model(model, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"The model trained on \d+ of the test identities"):
        function(vgosl.load_model(tmp_path / "model.safetensors"), renamed_training_directory)


def test_score_allows_only_official_benchmarks_own_duplicates(model, data):
    duplicate = data.train[:1].assign(identity=data.gallery.identity.iloc[0])
    leaked = replace(data, gallery=pd.concat([data.gallery, duplicate], ignore_index=True))
    assert vgosl.score(model, replace(leaked, official=True)).mAP > 0
    for rejected in (replace(leaked, official=False), replace(leaked, official=True, train=data.train[1:])):
        with pytest.raises(ValueError, match="trained on 1 of"):
            vgosl.score(model, rejected)


def test_score_rejects_training_identity_unless_labels_restart(model, data):
    shared = replace(data, train=data.train.assign(identity=data.query.identity.iloc[0]))
    with pytest.raises(ValueError, match="trained on 1 of"):
        vgosl.score(model, shared)
    assert vgosl.score(model, replace(shared, expected=("shared_identities",))).mAP > 0


@pytest.mark.slow
def test_fine_tuned_model_keeps_digests_of_both_training_sets(data):
    first, second = (replace(data, train=data.train[rows]) for rows in (slice(128), slice(128, 256)))
    overrides = OVERRIDES | {"max_steps": 1, "tests": [], "batch_identities": 2}
    run = vgosl.train("baseline", dataset=first, **overrides)
    assert run.load().training_digests == encode_image_digests(first.train.path)
    run = vgosl.train("baseline", dataset=second, init=str(run.path), **overrides)
    assert run.load().training_digests == encode_image_digests(data.train.path[:256])


def test_training_split_of_release_is_recovered_without_digests(model, data, tmp_path):
    for index, row in enumerate(data.train.groupby("identity").head(2).itertuples()):
        (directory := tmp_path / f"person{row.identity}").mkdir(exist_ok=True)
        shutil.copy(row.path, directory / f"{index}.png")
    crops = vgosl.load_dataset(tmp_path)
    rows = pd.concat([crops.train, crops.query, crops.gallery]).sort_values("path")
    train = hold_out_identities(replace(crops, train=rows), 0.25).train
    model.trained_on, model.training_digests = (hash_split(train),), ""
    assert recover_training_digests(model, crops) == encode_image_digests(train.path)
