"""Requests are resolved to keys and validated before anything is trained."""

import inspect
import shutil
from dataclasses import replace
from unittest.mock import patch

import pandas as pd
import pytest

import vgosl
from vgosl.config import FIELDS
from vgosl.data.cache import hash_split
from vgosl.experiments.jobs import Planner
from vgosl.experiments.train import dry_run, train_all, validate_jobs
from vgosl.inference.leakage import encode_image_digests
from vgosl.methods.baseline import Baseline

QUICK = {"profile": "demo", "backbone": "test_vit", "pretrained": False, "max_steps": 2}


def test_train_keywords_are_config_fields():
    assert set(inspect.signature(vgosl.train).parameters) - set(FIELDS) == {"overrides"}


def test_dry_run_collects_the_request_and_exits_the_block():
    with dry_run() as requests:
        vgosl.train("vgosl", seed=5, parts=2)
        pytest.fail("the block continued")
    assert requests == [{"method": "vgosl", "seed": 5, "parts": 2}]


def test_missing_test_set_suggests_the_others():
    with pytest.raises(FileNotFoundError, match=r"pass tests=\['demo'\]"):
        vgosl.train("baseline", tests=["demo", "no/such/directory"], **QUICK)


@pytest.mark.slow
def test_missing_ok_omits_missing_datasets():
    requests = [QUICK | {"method": "baseline", "tests": ["demo", "no/such"]}, {"dataset": "no/such"}]
    partial, absent = train_all(requests, missing_ok=True)
    assert list(partial.scores.index) == ["demo"] and absent is None


def save_initial_model(path, train, has_digests=True):
    model = vgosl.create_model("baseline", dataset="demo", **QUICK)
    model.trained_on = (hash_split(train),)
    model.training_digests = encode_image_digests(train.path) if has_digests else ""
    vgosl.save_model(model, path)
    return path


@pytest.mark.parametrize("has_digests", [True, False])
def test_train_rejects_test_images_that_init_trained_on(tmp_path, has_digests):
    train = vgosl.load_dataset("demo").train
    init = save_initial_model(tmp_path / "general.safetensors", train, has_digests)
    for index, row in enumerate(train[:96].itertuples()):
        (directory := tmp_path / "crops" / f"person{row.identity}").mkdir(parents=True, exist_ok=True)
        shutil.copy(row.path, directory / f"{index}.png")
    with (
        patch("vgosl.experiments.train.run_job", side_effect=AssertionError("training started")),
        pytest.raises(ValueError, match=r"init=.*general\.safetensors trained on \d+ of the test identities"),
    ):
        vgosl.train(dataset=tmp_path / "crops", init=init, **QUICK)


def test_validate_jobs_allows_init_with_benchmarks_own_duplicates(tmp_path):
    demo, planner = vgosl.load_dataset("demo"), Planner()
    init = save_initial_model(tmp_path / "general.safetensors", demo.train)
    duplicate = demo.train[:1].assign(identity=demo.gallery.identity.iloc[0])
    gallery = pd.concat([demo.gallery, duplicate], ignore_index=True)
    benchmark = replace(demo, name="benchmark", gallery=gallery, official=True, expected=("leaked_files",))
    job = planner.create_job(QUICK | {"dataset": benchmark, "tests": [benchmark, "demo"], "init": init})
    job.probe_values = {}  # skips the probe's training steps
    validate_jobs([job], planner)
    assert list(job.notes) == ["benchmark", "demo"]


def test_training_image_in_another_test_set_is_rejected():
    demo = vgosl.load_dataset("demo")
    leaking = replace(demo, train=demo.train[:0], gallery=pd.concat([demo.gallery, demo.train[:1]]))
    with pytest.raises(ValueError, match="contains images that the run trains on"):
        vgosl.train("baseline", tests=[leaking], **QUICK)


def test_batch_with_too_many_identities_is_rejected():
    with pytest.raises(ValueError, match="batch_identities=80 or fewer"):
        vgosl.train("spt", batch_identities=100, **QUICK)


def test_user_method_with_built_in_name_is_rejected():
    with pytest.raises(ValueError, match="built-in"):
        Planner().create_job({"method": type("Mine", (Baseline,), {"name": "vgosl"})})


def test_training_key_depends_on_image_content_and_not_on_paths(tmp_path):
    def get_key(dataset):
        return Planner().create_job(QUICK | {"method": "vgosl", "dataset": dataset, "camera_weight": 3}).key

    demo = vgosl.load_dataset("demo")
    demo = replace(demo, train=demo.train[:16])
    copies = [shutil.copy(path, tmp_path / f"{index}.png") for index, path in enumerate(demo.train.path)]
    copied = replace(demo, train=demo.train.assign(path=copies))
    assert get_key(copied) == get_key(demo)
    shutil.copy(copies[1], copies[0])
    assert get_key(copied) != get_key(demo)


def test_keys_depend_on_rerank_test_set_and_versions(monkeypatch):
    def create_job(**overrides):
        return Planner().create_job(QUICK | {"method": "spt"} | overrides)

    job = create_job()
    assert len({*job.score_keys.values(), *create_job(rerank=True).score_keys.values()}) == 6
    monkeypatch.setattr("vgosl.experiments.jobs.EVALUATION_VERSION", 2)
    assert create_job().key == job.key and create_job().score_keys != job.score_keys
    monkeypatch.setattr(Baseline, "version", 2, raising=False)
    assert create_job().key != job.key


@pytest.mark.slow
def test_worker_rejects_job_if_data_or_package_differs(monkeypatch):
    job = Planner().create_job(QUICK | {"method": "baseline", "tests": ["demo"]})
    job.validate_environment()
    with pytest.raises(RuntimeError, match="in: test data"):
        replace(job, score_keys={"demo": "other"}).validate_environment()
    with pytest.raises(RuntimeError, match="in: training data"):
        replace(job, trained_on=["other"]).validate_environment()
    job.source = job.source | {"package": "other"}
    job.validate_environment()  # the probes are equal
    job.probe_values = job.probe_values | {"training": [0.0]}
    with pytest.raises(RuntimeError, match="in: package code"):
        job.validate_environment()
