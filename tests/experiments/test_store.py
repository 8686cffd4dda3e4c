"""Stored runs survive copying, report damage, and show their standard scores."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch

import vgosl
from vgosl.experiments.locks import LEASE, lock_directory
from vgosl.experiments.store import open_run, read_json, write_json
from vgosl.experiments.train import train_all
from vgosl.methods.baseline import Baseline
from vgosl.retrieval.distances import Metric

pytestmark = pytest.mark.slow
QUICK = {"profile": "demo", "backbone": "test_vit", "pretrained": False, "max_steps": 2, "tests": ["demo"]}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VGOSL_RUNS", str(tmp_path_factory.mktemp("store")))
        return vgosl.train("baseline", **QUICK)


@pytest.fixture
def directory(original, tmp_path, monkeypatch):
    "A copy of the run, in a store of its own."
    monkeypatch.setenv("VGOSL_RUNS", str(tmp_path))
    return shutil.copytree(original.path, tmp_path / original.name)


def test_metadata_describes_the_training(original):
    assert original.step_count == len(original.history) == 2
    assert original.seconds == pytest.approx(original.history.seconds.iloc[-1])
    assert original.metadata["loss_terms"] == ["identity", "triplet"]
    assert {"python", "vgosl", "torch", "timm", "numpy", "pillow"} <= set(original.provenance["versions"])
    assert {"mAP_without_cameras", "rank1_without_cameras"} < set(original.scores)
    assert original.results["demo"]["median_impostor_distance"] > 0


def test_copied_store_is_reused_despite_file_times_and_lease(original, directory):
    with lock_directory(original.path):
        shutil.copyfile(original.path / LEASE, directory / LEASE)
    for path in directory.rglob("*"):
        os.utime(path, (0, 0))
    copied, expected = (vgosl.runs(x.parent).drop(columns=["path", "MB"]) for x in (directory, original.path))
    assert copied.equals(expected)
    assert vgosl.train("baseline", **QUICK).scores.equals(original.scores)
    assert (directory / "weights.safetensors").stat().st_mtime == 0


def test_run_without_weights_joins_tables_and_names_what_needs_them(original, directory):
    (directory / "weights.safetensors").unlink()
    assert vgosl.runs()[["state", "has_weights"]].to_numpy().tolist() == [["finished", False]]
    assert vgosl.train("baseline", **QUICK).scores.equals(original.scores)
    assert vgosl.table({"copy": directory}).frame.mAP[0] == 100 * original.scores.mAP["demo"]
    with pytest.raises(FileNotFoundError, match="needed to load the model"):
        open_run(directory).load()
    with pytest.raises(FileNotFoundError, match="needed to score demo:partial"):
        vgosl.train("baseline", **QUICK | {"tests": ["demo:partial"]})


def test_prerequisite_without_weights_is_needed_only_for_training(directory):
    run = vgosl.train("spt", **QUICK)
    (run.prerequisites["selector"].path / "weights.safetensors").unlink()
    assert vgosl.train("spt", **QUICK).path == run.path
    with pytest.raises(FileNotFoundError, match="needed to train spt"):
        vgosl.train("spt", min_overlap=0.3, **QUICK)


@pytest.mark.parametrize("pattern", ["run.json", "history.csv", "weights.safetensors", "scores/*"])
def test_damaged_file_is_named_by_listing_and_by_train(original, directory, pattern):
    shutil.copytree(original.path, directory.with_name("intact"))
    (directory.parent / "notes.txt").touch()
    (path,) = directory.glob(pattern)
    may_be_absent = pattern in ("weights.safetensors", "scores/*")
    for content in [b"", b"[]", path.read_bytes()[:-3], *([] if may_be_absent else [None])]:
        path.unlink() if content is None else path.write_bytes(content)
        listing = vgosl.runs()
        assert listing.state[directory.name] == "damaged" and listing.state["intact"] == "finished"
        assert path.name in listing.problem[directory.name]
    with pytest.raises(ValueError, match=path.name):
        vgosl.train("baseline", **QUICK)


@pytest.mark.parametrize("pattern", ["scores/*", "queries/*"])
def test_corrupt_result_names_a_remedy_that_works(original, directory, pattern):
    (path,) = directory.glob(pattern)
    path.write_text('{"format": 2, "te')
    with pytest.raises(ValueError, match=f"Delete scores/{path.name}, and the run is scored again"):
        open_run(directory)
    (directory / "scores" / path.name).unlink()
    assert vgosl.train("baseline", **QUICK).scores.equals(original.scores)


def test_listing_distinguishes_running_from_unfinished(directory):
    shutil.rmtree(directory / "scores")
    (directory / "weights.safetensors").unlink()
    metadata, history = read_json(directory / "run.json"), directory / "history.csv"
    write_json(directory / "run.json", {name: x for name, x in metadata.items() if name != "seconds"})
    history.write_text("".join(history.read_text().splitlines(keepends=True)[:2]))
    (directory.parent / "notes").mkdir()
    with lock_directory(directory):
        assert vgosl.runs().state.tolist() == ["running"]
        lease = (directory / LEASE).read_bytes()
    (directory / LEASE).write_bytes(lease)
    assert vgosl.runs()[["state", "progress"]].to_numpy().tolist() == [["unfinished", 0.5]]
    with pytest.raises(FileNotFoundError, match="finished run"):
        open_run(directory)


def test_listing_does_not_import_torch(directory):
    code = "import sys, vgosl; assert len(vgosl.runs()) == 1 and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], stdin=subprocess.DEVNULL, check=True)


@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_path_gives_standard_scores_unless_only_reranked_exist(tmp_path, monkeypatch, order):
    monkeypatch.setenv("VGOSL_RUNS", str(tmp_path))
    runs = {}
    for rerank in order:
        runs[rerank] = vgosl.train("baseline", rerank=rerank, **QUICK)
        by_path = open_run(runs[rerank].path)
        assert by_path.scores.equals(runs[min(runs)].scores)
        assert by_path.results["demo"]["rerank"] == by_path.config.rerank == min(runs)
    assert not runs[True].scores.equals(runs[False].scores)


def test_path_never_gives_scores_of_a_reverted_metric(tmp_path, monkeypatch):
    def define_method(order):
        @dataclass(frozen=True)
        class Minkowski(Metric):
            name = "minkowski"

            def distances(self, query, gallery):
                return torch.cdist(query, gallery, p=order)

        return type("WithMinkowski", (Baseline,), {"metric": Minkowski(), "__module__": __name__})

    monkeypatch.setenv("VGOSL_RUNS", str(tmp_path))
    kept, abandoned = (vgosl.train(define_method(order), **QUICK) for order in (1, 8))
    assert kept.path == abandoned.path and not kept.scores.equals(abandoned.scores)
    method = define_method(1)
    assert train_all([kept.path])[0].scores.equals(kept.scores)
    vgosl.train(method, **QUICK)
    assert open_run(kept.path).scores.equals(kept.scores)  # without the method's definition too
