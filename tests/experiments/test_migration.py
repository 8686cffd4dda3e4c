"""Runs that release 0.1.0 stored join tables, and are reused if the current code would train the same weights."""

import json

import pytest

import vgosl
from vgosl.experiments.jobs import Planner
from vgosl.experiments.records import export_record
from vgosl.experiments.store import open_run

pytestmark = pytest.mark.slow


def get_request(artifacts, method):
    directory = artifacts.directory / artifacts.expected["runs"][method]["path"]
    return directory, json.loads((directory / "run.json").read_bytes())["config"]


def test_format_1_run_without_weights_joins_table_and_exports(release_artifacts, tmp_path):
    directory, _ = get_request(release_artifacts, "vgosl")
    (directory / "weights.safetensors").unlink()
    run = open_run(directory)
    assert (run.step_count, run.seconds) == (6, run.history.seconds.iloc[-1])
    assert run.metadata["loss_terms"] == ["identity", "triplet", "visibility"]
    assert (run.provenance["device"], run.provenance["versions"]["vgosl"]) == ("cpu", "0.1.0")
    frame = vgosl.table({"directory": directory, "record": export_record(run, tmp_path)}).frame
    expected = release_artifacts.expected["runs"]["vgosl"]["scores"]["mAP"]
    assert frame.mAP.dropna().tolist() == pytest.approx([100 * expected] * 2)


@pytest.mark.parametrize("method", ["vgosl", "dpm", "spt", "vgosl-fast"])
def test_format_1_run_is_reused_with_the_same_scores(release_artifacts, monkeypatch, capsys, method):
    directory, request = get_request(release_artifacts, method)
    monkeypatch.setenv("VGOSL_RUNS", str(directory.parent))
    defaults = {"triplet_warmup": (0, 0), "camera_dropout": 0, "gate_lr": 1, "test_after_neck": False}
    run = vgosl.train(**defaults | request)
    assert run.path == directory and "Training" not in capsys.readouterr().err
    expected = release_artifacts.expected["runs"][method]["scores"]
    assert run.scores.loc["demo", list(expected)].to_dict() == pytest.approx(expected)


def test_format_1_run_is_not_reused_if_either_code_differs(release_artifacts, monkeypatch):
    directory, request = get_request(release_artifacts, "vgosl-fast")
    monkeypatch.setenv("VGOSL_RUNS", str(directory.parent))
    assert Planner().create_job(request).state == "stored"
    assert Planner().create_job(request | {"seed": 2}).state == "new"
    with monkeypatch.context() as patch:
        patch.setattr("vgosl.experiments.probe.Probe.load_values", lambda *_: {"training": [1.0]})
        assert Planner().create_job(request).state == "new"
    metadata = json.loads((directory / "run.json").read_bytes())
    metadata["ingredients"]["code"]["triplet_loss"] = "edited"
    (directory / "run.json").write_text(json.dumps(metadata))
    assert Planner().create_job(request).state == "new"
