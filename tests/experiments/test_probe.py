"""The probe detects the package edits that change results, and no others."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from children import Child, needs_fork

import vgosl
from vgosl.experiments.jobs import Planner
from vgosl.experiments.migration import RELEASE_CODE
from vgosl.experiments.probe import are_values_close, create_reference_probe
from vgosl.methods.baseline import Baseline
from vgosl.methods.registry import BUILT_IN

pytestmark = pytest.mark.slow
RELEASE_PROBES = json.loads(Path(__file__).with_name("release_probes.json").read_bytes())
QUICK = {"profile": "demo", "backbone": "test_vit", "pretrained": False, "max_steps": 2, "device": "cpu"}


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("method", RELEASE_PROBES)
def test_reference_probe_equals_release(method, optimizer):
    expected, values = (
        RELEASE_PROBES[method][optimizer],
        create_reference_probe(method, optimizer).compute_values(),
    )
    assert values["training"] == pytest.approx(expected["training"], rel=1e-5)
    assert values["scoring"][:2] == pytest.approx(expected["scoring"])
    assert sum(expected["training"]) == pytest.approx(RELEASE_CODE[method][1][optimizer])


def test_release_fixture_covers_every_built_in_method():
    assert set(RELEASE_PROBES) == set(RELEASE_CODE) == set(BUILT_IN)


@pytest.mark.parametrize(
    "overrides",
    [
        {"method": "vgosl", "parts": 6, "profile": "released", "dataset": "demo", "stride": 11},
        {"method": "vgosl-fast", "parts": 6, "optimiser": "muon"},
        {"method": "dpm-spt", "selector_terms": "code", "selector_layers": "code", "rerank": True},
    ],
    ids=lambda overrides: overrides["method"],
)
def test_probe_runs_with_options(overrides):
    values = Planner().create_job(QUICK | overrides).probe.compute_values()
    assert values["scoring"] and are_values_close(values["training"], values["training"])  # NaN is not close


def test_probe_depends_on_each_recipe_field():
    def compute_training_values(**overrides):
        return Planner().create_job(QUICK | {"method": "vgosl"} | overrides).probe.compute_values()["training"]

    values = compute_training_values()
    for overrides in ({"triplet_warmup": (0.1, 0.9)}, {"camera_dropout": 0.9}, {"gate_lr": 3.0}):
        assert not are_values_close(compute_training_values(**overrides), values), overrides


def test_method_that_cannot_be_probed_is_reused_until_the_package_changes(tmp_path, monkeypatch, capsys):
    class Float32Only(Baseline):
        def losses(self, batch):
            batch.images = batch.images.float()
            return super().losses(batch)

    monkeypatch.setenv("VGOSL_RUNS", str(tmp_path))
    request = QUICK | {"method": Float32Only, "tests": []}
    run = vgosl.train(**request)
    assert "The probe of Float32Only failed" in capsys.readouterr().err
    assert Planner().create_job(request).path == run.path
    monkeypatch.setattr("vgosl.experiments.keys.hash_package", lambda: "edited")
    assert Planner().create_job(request).state == "new"


def train_with_package(root):
    "Import the package in `root` in place of the installed one, and train a small baseline."
    from children import make_tiny_request

    request = make_tiny_request(epochs=1, eval_every=0, image_size=(64, 32))
    for name in [name for name in sys.modules if name.partition(".")[0] == "vgosl"]:
        del sys.modules[name]
    sys.path.insert(0, str(root))
    import vgosl
    from vgosl.data.dataset import Dataset

    assert Path(vgosl.__file__).is_relative_to(root)
    data = Dataset(**vars(request["dataset"]))
    run = vgosl.train(**request | {"dataset": data, "tests": [data]})
    print(f"Result: {run.name} {run.results['demo']['median_impostor_distance']}", file=sys.stderr)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    "A copy of the package, a store with its run, and the result line of that run."
    root = tmp_path_factory.mktemp("original")
    shutil.copytree(Path(vgosl.__file__).parent, root / "vgosl", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(
        Path(__file__).parents[2] / "data_manifests", root / "vgosl/data_manifests", dirs_exist_ok=True
    )
    return root, Child(root / "runs", train_with_package, root).wait_for_exit().splitlines()[-1]


def train_after_edit(original_root, root, file, pattern, replacement):
    "Copy the package and its store to `root`, edit `file` there, and return the output of a request."
    shutil.copytree(original_root, root, dirs_exist_ok=True)
    path = root / "vgosl" / file
    text, count = re.subn(pattern, replacement, path.read_text(encoding="utf-8"))
    assert count, f"{file} no longer contains {pattern}"
    path.write_text(text, encoding="utf-8")
    return Child(root / "runs", train_with_package, root).wait_for_exit()


@needs_fork
@pytest.mark.parametrize(
    "edit",
    [
        ("losses.py", r"\bdistances\b", "renamed_variable"),
        ("data/samplers.py", r"raise ValueError\((\s*)f\"", r'raise ValueError(\1f"Reworded: '),
        ("training/cuda_graphs.py", r"torch\.cuda\.Stream\(", "torch.cuda.current_stream("),
    ],
    ids=["local variable", "error message", "CUDA stream"],
)
def test_edit_without_effect_reuses_run_and_scores(original, tmp_path, edit):
    root, result = original
    assert train_after_edit(root, tmp_path, *edit).splitlines() == [result]


@needs_fork
@pytest.mark.parametrize(
    "edit",
    [
        ("training/trainer.py", r"manual_seed\(config\.seed\)", "manual_seed(config.seed + 1)"),
        ("experiments/trainer_evaluator.py", '"bicubic"', '"bilinear"'),
        ("training/loop.py", r"model\.train\(\)", "model.eval()"),
    ],
    ids=["initialization seed", "resample filter", "eval mode"],
)
def test_edit_to_training_retrains_and_revert_restores_run(original, tmp_path, edit):
    root, result = original
    output = train_after_edit(root, tmp_path, *edit)
    assert "Training baseline" in output and "a probe run computes different values" in output
    assert len(list(tmp_path.glob("runs/baseline-*/weights.safetensors"))) == 2
    assert Child(tmp_path / "runs", train_with_package, root).wait_for_exit().splitlines() == [result]


@needs_fork
def test_edit_to_scoring_only_rescores_and_revert_restores_scores(original, tmp_path):
    root, result = original
    output = train_after_edit(root, tmp_path, "inference/evaluation.py", '"bilinear"', '"bicubic"')
    assert "Training" not in output and "demo: mAP" in output and result not in output
    assert Child(tmp_path / "runs", train_with_package, root).wait_for_exit().splitlines() == [result]
