"""Files of format 1, written by release 0.1.0, open with the results that the release gave."""

import json
import os

import numpy as np
import pytest

import vgosl
from vgosl.experiments.store import open_run

pytestmark = pytest.mark.slow
METHODS = ["vgosl", "dpm", "spt", "vgosl-fast"]
CALIBRATED_METHODS = ["vgosl", "dpm"]


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_run_opens_with_same_scores(release_artifacts, method):
    expected = release_artifacts.expected["runs"][method]
    run = open_run(release_artifacts.directory / expected["path"])
    assert run.config.method == method
    assert run.scores.loc["demo", list(expected["scores"])].to_dict() == pytest.approx(expected["scores"])


@pytest.mark.parametrize("method", METHODS)
def test_run_weights_give_same_vectors(release_artifacts, method):
    expected, paths = release_artifacts.expected, release_artifacts.query_paths
    model = vgosl.load_model(release_artifacts.directory / expected["runs"][method]["path"])
    assert_close(model.embed(paths), release_artifacts.vectors[method])
    if model.config.camera_weight:
        assert_close(model.embed(paths, expected["cameras"]), release_artifacts.vectors[f"{method}_cameras"])


def test_checkpoint_resumes_to_same_weights(release_artifacts, monkeypatch):
    "The request repeats the stored config, so the test does not depend on the profile's current recipe."
    from vgosl.training.trainer import Trainer

    expected = release_artifacts.expected
    run_directory = release_artifacts.directory / expected["unfinished"]["path"]
    stored_config = json.loads((run_directory / "run.json").read_bytes())["config"]
    monkeypatch.setenv("VGOSL_RUNS", str(run_directory.parent))
    steps, original_step = [], Trainer.step

    def record_step(trainer):
        if trainer.config.max_steps == stored_config["max_steps"]:
            steps.append(trainer.global_step)
        return original_step(trainer)

    monkeypatch.setattr(Trainer, "step", record_step)
    new_fields = {"triplet_warmup": (0, 0), "camera_dropout": 0, "gate_lr": 1, "test_after_neck": False}
    run = vgosl.train(**new_fields | stored_config)
    assert steps == [3, 4, 5]
    assert_close(run.load().embed(release_artifacts.query_paths), release_artifacts.vectors["resumed"])


@pytest.mark.parametrize("method", CALIBRATED_METHODS)
def test_calibrated_weights_give_same_comparisons(release_artifacts, method):
    directory, expected = release_artifacts.directory, release_artifacts.expected
    model = vgosl.load_model(directory / f"{method}.safetensors")
    assert_close(model.embed(release_artifacts.query_paths), release_artifacts.vectors[method])
    for path, fields in zip(expected["crops"], expected["models"][method]["comparisons"], strict=True):
        comparison = vgosl.compare(model, release_artifacts.query_paths[0], directory / path)
        assert {name: getattr(comparison, name) for name in fields} == pytest.approx(fields, abs=1e-5)


@pytest.mark.parametrize("method", CALIBRATED_METHODS)
def test_gallery_opens_with_same_rows_and_search_results(release_artifacts, method):
    directory, expected = release_artifacts.directory, release_artifacts.expected["galleries"][method]
    model = vgosl.load_model(directory / f"{method}.safetensors")
    gallery = vgosl.Gallery.open(model, directory / f"{method}.gallery")
    assert np.array_equal(gallery.vectors, release_artifacts.vectors[f"{method}_gallery"])
    assert list(gallery.table.label) == expected["labels"]
    assert [os.path.relpath(path, directory) for path in gallery.table.path[:12]] == expected["paths"][:12]
    assert gallery.threshold == pytest.approx(expected["threshold"])
    results = gallery.search(release_artifacts.query_paths, k=5)
    for name, values in expected["search"].items():
        assert results[name].tolist() == pytest.approx(values, abs=1e-5), name


def test_onnx_file_gives_same_vectors_and_threshold(release_artifacts):
    model, paths = vgosl.load_model(release_artifacts.directory / "vgosl.onnx"), release_artifacts.query_paths
    assert_close(model.embed(paths), release_artifacts.vectors["onnx"])
    expected_threshold = release_artifacts.expected["models"]["vgosl"]["calibration"]["threshold"]
    assert vgosl.compare(model, *paths[:2]).threshold == pytest.approx(expected_threshold)
