"""End-to-end training through the public API, with a test backbone."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import vgosl
from vgosl.analysis.diagnostics import VisibilityOnly, compute_gate_correlations
from vgosl.experiments.jobs import Planner
from vgosl.experiments.planning import plan_runs
from vgosl.methods.baseline import Baseline
from vgosl.methods.registry import BUILT_IN

pytestmark = pytest.mark.slow
TEST_MODEL = {"profile": "demo", "backbone": "test_vit", "pretrained": False}
QUICK = TEST_MODEL | {"max_steps": 4}


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_RUNS", str(tmp_path / "runs"))
    return tmp_path / "runs"


def assert_same_weights(first, second):
    torch.testing.assert_close(first.load().state_dict(), second.load().state_dict(), atol=0, rtol=0)


def start_script(directory, text):
    (directory / "script.py").write_text(text, encoding="utf-8")
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, directory / "script.py"], text=True, **pipes)


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
@pytest.mark.parametrize("method", BUILT_IN)
def test_every_method_trains_scores_and_reloads(method, device):
    if not torch.get_device_module(device).is_available():
        pytest.skip(f"no {device} device")
    run = vgosl.train(method, device=device, drop_path=0.1, tests=["demo:occluded"], **QUICK)
    assert len(run.history) == 4 and np.isfinite(run.history.loss).all()
    assert {path.name for path in run.path.glob("*.safetensors")} == {"weights.safetensors"}

    model, data = vgosl.load_model(run.path, device), vgosl.load_dataset("demo:occluded")
    query, gallery = data.query, data.gallery
    features = model.embed(query.path, query.camera), model.embed(gallery.path, gallery.camera)
    scores = vgosl.evaluate(*features, query.identity, gallery.identity, query.camera, gallery.camera)
    assert scores.mAP == pytest.approx(run.scores.mAP.item())


def test_second_stages_mix_and_share_one_selector(store):
    first = vgosl.train("spt", budget=0.6, tests=[], **QUICK)
    other = vgosl.train("spt", budget=0.6, min_overlap=0.3, tests=[], **QUICK)
    assert first.path != other.path and len(list(store.glob("spt-selector-*"))) == 1
    assert first.prerequisites["selector"].path == other.prerequisites["selector"].path
    assert first.history.mixed.mean() >= 0.2 / 2


def test_visibility_loss_alone_trains_gate():
    run = vgosl.train(
        VisibilityOnly, tests=[], epochs=10, batch_identities=4, lr=1e-3, max_steps=300, **TEST_MODEL
    )
    assert min(compute_gate_correlations(run.load(), vgosl.load_dataset("demo").gallery.path)) >= 0.9


def test_killed_script_resumes_to_uninterrupted_weights(tmp_path, store, monkeypatch):
    "The script has no `__main__` guard, and spawns processes as macOS and Windows do."
    overrides = TEST_MODEL | {"method": "baseline", "epochs": 4, "drop_path": 0.1, "tests": [], "device": "cpu"}
    script = (
        f"import multiprocessing, vgosl\nmultiprocessing.set_start_method('spawn')\nvgosl.train(**{overrides})"
    )
    with start_script(tmp_path, script) as process:
        while not list(store.glob("*/checkpoint.safetensors")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.kill()
    assert plan_runs([overrides]).state.item() == "unfinished"
    resumed = vgosl.train(**overrides)

    monkeypatch.setenv("VGOSL_RUNS", str(tmp_path / "other_store"))
    uninterrupted = vgosl.train(**overrides)
    assert_same_weights(resumed, uninterrupted)
    assert resumed.history.loss.equals(uninterrupted.history.loss)


def test_score_curve_on_holdout_does_not_change_weights(tmp_path, monkeypatch):
    overrides = TEST_MODEL | {"method": "baseline", "epochs": 2, "holdout": 0.25, "device": "cpu"}
    with_curve = vgosl.train(eval_every=1, **overrides)
    assert list(with_curve.scores.index) == ["holdout", "holdout:simulated"]
    assert with_curve.load().identities == 60
    curve = with_curve.history["holdout mAP"].dropna()
    assert len(curve) == 2 and curve.iloc[-1] == pytest.approx(with_curve.scores.mAP["holdout"])

    monkeypatch.setenv("VGOSL_RUNS", str(tmp_path / "other_store"))
    assert_same_weights(with_curve, vgosl.train(**overrides))


def test_training_accepts_single_image_identities_and_unseen_cameras():
    demo = vgosl.load_dataset("demo")
    train = pd.concat([demo.train[:32], demo.train[32::8]], ignore_index=True)
    train["camera"] = np.resize([1, 5, 9], len(train))

    def offset_test_cameras(offset):
        tests = {
            split: getattr(demo, split).eval(f"camera = camera + {offset}") for split in ("query", "gallery")
        }
        return replace(demo, train=train, **tests)

    run = vgosl.train(dataset=offset_test_cameras(11), camera_weight=3, **QUICK)
    assert np.isfinite(run.history.loss).all() and run.load().cameras == ("1", "5", "9")
    assert vgosl.score(run.load(), offset_test_cameras(40)).mAP == run.scores.mAP.item()


def test_fine_tuning_inherits_config_and_weights():
    general = vgosl.train("vgosl", parts=2, stride=12, tests=[], **QUICK)
    demo = vgosl.load_dataset("demo")
    tuned = vgosl.train(dataset=replace(demo, train=demo.train[:80]), init=general.path, max_steps=1, lr=1e-9)
    before, after = general.load(), tuned.load()
    assert (after.options.parts, after.config.stride, after.identities) == (2, 12, 10)
    torch.testing.assert_close(after.backbone.blocks.state_dict(), before.backbone.blocks.state_dict())


def test_method_with_global_log_and_aliased_layer_trains_once(store):
    log = []

    class WithLog(Baseline):
        def build(self):
            super().build()
            self.last = self.backbone.blocks[-1]

        def losses(self, batch):
            if batch.images.dtype == torch.float32:  # not the probe
                log.append(batch.draws.step)
            return super().losses(batch)

    first, second = (vgosl.train(WithLog, tests=["demo"], **QUICK) for _ in range(2))
    assert first.path == second.path and log == [0, 1, 2, 3]
    assert vgosl.load_model(first).name == "WithLog"


def test_guide_method_resumes_reloads_and_retrains_only_after_edit(tmp_path, capsys, monkeypatch):
    cells = json.loads((Path(__file__).parents[1] / "nbs/guides/add_a_method.ipynb").read_bytes())["cells"]
    (source,) = [text for cell in cells if "class Gray(" in (text := "".join(cell["source"]))]

    def define_method(text):
        (file := tmp_path / f"cell{len(list(tmp_path.iterdir()))}.py").write_text(text)
        exec(compile(text, file, "exec"), scope := {"__name__": "__main__"})
        return scope["Gray"]

    overrides = TEST_MODEL | {"epochs": 2, "tests": ["demo"], "device": "cpu"}
    baseline, gray = vgosl.train("baseline", **overrides), define_method(source)

    def interrupt_step(optimizer, *_):
        if any(state["step"] == 25 for state in optimizer.state.values()):
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(interrupt_step), pytest.raises(KeyboardInterrupt):
        vgosl.train(gray, **overrides)
    run = vgosl.train(gray, **overrides)
    assert "Resuming at step" in capsys.readouterr().err

    script = f"{source}\nprint(vgosl.score(vgosl.load_model({str(run.path)!r}, 'cpu'), 'demo').mAP)"
    script += f"\nprint(vgosl.train(Gray, **{overrides}).key)"
    printed, messages = start_script(tmp_path, script).communicate()
    assert printed.split() == [str(run.scores.mAP.item()), run.key], messages

    def get_states(old, new):
        assert old in source
        return plan_runs(
            [overrides | {"method": each} for each in (define_method(source.replace(old, new)), "baseline")]
        ).state.tolist()

    assert get_states("# [identities", "# a comment [") == get_states("p=1", "p=3") == ["stored", "stored"]
    assert get_states(".square()", ".abs()") == ["new", "stored"]
    rescored = vgosl.train(define_method(source.replace("p=1", "p=3")), **overrides)
    assert rescored.path == run.path and rescored.scores.mAP.item() != run.scores.mAP.item()
    vgosl.train(define_method(source.replace(".square()", ".abs()")), **overrides)
    assert "code (Gray.losses)" in capsys.readouterr().err
    assert vgosl.table({"old": run.path, "baseline": baseline}).frame.mAP[0] > 0

    monkeypatch.setenv("VGOSL_RUNS", str(tmp_path / "other_store"))
    assert_same_weights(run, vgosl.train(gray, **overrides))


def test_keys_are_independent_of_processor_and_earlier_inference(monkeypatch):
    overrides = {"method": "vgosl", "profile": "demo", "backbone": "test_vit", "pretrained": False}
    before = Planner().create_job(overrides)
    model = vgosl.create_model(**overrides)
    model.embed(before.data.query.path[:2])
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    after = Planner().create_job(overrides)
    assert (after.key, after.score_keys) == (before.key, before.score_keys)
