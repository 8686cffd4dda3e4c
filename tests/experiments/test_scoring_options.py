"""The values of a scoring-only option share one training, and each has its own scores."""

from dataclasses import dataclass

import pytest

import vgosl
from vgosl.config import ScoringOnly, Share
from vgosl.experiments.jobs import Planner
from vgosl.experiments.records import export_record, use_records
from vgosl.experiments.store import open_run
from vgosl.experiments.train import train_all
from vgosl.methods.baseline import Baseline
from vgosl.methods.registry import configure

QUICK = {"profile": "demo", "backbone": "test_vit", "pretrained": False, "max_steps": 2, "tests": ["demo"]}


class Truncated(Baseline):
    @dataclass
    class Options:
        width: ScoringOnly[int] = 64
        scale: Share = 1.0

    def features(self, images, cameras=None):
        return super().features(images, cameras)[:, : self.options.width]


@pytest.fixture(scope="module")
def runs():
    return train_all([QUICK | {"method": Truncated, "width": width} for width in (32, 4)])


def get_width(model):
    return model.embed([]).shape[1]


def test_option_changes_the_score_key_and_not_the_training_key():
    planner = Planner()
    default, narrow, scaled = (
        planner.create_job(QUICK | {"method": Truncated} | x) for x in ({}, {"width": 4}, {"scale": 0.5})
    )
    assert default.key == narrow.key != scaled.key
    assert narrow.score_keys != default.score_keys == scaled.score_keys


def test_option_keeps_its_constraint_and_a_subclass_can_redeclare_it():
    class Redeclared(Truncated):
        @dataclass
        class Options:
            width: int = 8
            threshold: ScoringOnly[Share] = 0.5

    assert configure(Redeclared).scoring_options == {"threshold": 0.5}
    with pytest.raises(ValueError, match="threshold=2"):
        configure(Redeclared, threshold=2)


@pytest.mark.slow
def test_values_share_weights_and_score_as_their_models(runs):
    assert runs[0].path == runs[1].path and not runs[0].scores.equals(runs[1].scores)
    for run, width in zip(runs, (32, 4), strict=True):
        assert get_width(model := run.load()) == get_width(vgosl.load_model(run)) == width
        assert vgosl.score(model, "demo").mAP == run.scores.mAP["demo"]


@pytest.mark.slow
def test_path_opens_with_the_value_that_trained_it(runs):
    (opened,) = train_all([runs[1].path])
    assert opened.scoring_options == {"width": 32} and opened.scores.equals(runs[0].scores)
    assert get_width(vgosl.load_model(runs[1].path)) == 32
    assert vgosl.runs().loc[opened.name, "demo mAP"] == runs[0].scores.mAP["demo"]


@pytest.mark.slow
def test_load_model_overrides_only_scoring_options_and_discards_calibration(runs, tmp_path):
    model = runs[1].load()
    model.calibration = {"threshold": 0.8}
    vgosl.save_model(model, path := tmp_path / "model.safetensors")
    assert vgosl.load_model(path, width=4).calibration == model.calibration
    assert get_width(wider := vgosl.load_model(path, width=9)) == 9 and wider.calibration is None
    with pytest.raises(ValueError, match="scale cannot be given"):
        vgosl.load_model(path, scale=0.5)


@pytest.mark.slow
def test_record_answers_each_recorded_value_and_no_other(runs, tmp_path):
    for run in reversed(runs):
        run.measure("width", lambda run: {"width": get_width(run.load())})
        path = export_record(run, tmp_path)
        assert open_run(path).scoring_options == run.scoring_options
    with use_records(tmp_path):
        for run, width in zip(runs, (32, 4), strict=True):
            recorded = vgosl.train(Truncated, width=width, **QUICK)
            assert recorded.scores.equals(run.scores) and recorded.measure("width", dict) == {"width": width}
        with pytest.raises(FileNotFoundError, match="no record"):
            vgosl.train(Truncated, width=5, **QUICK)


@pytest.mark.slow
def test_option_that_training_reads_is_rejected_before_training():
    class Misdeclared(Truncated):
        def losses(self, batch):
            return {name: self.options.width * term for name, term in super().losses(batch).items()}

    with pytest.raises(ValueError, match="width=4 changes the training of Misdeclared"):
        vgosl.train(Misdeclared, width=4, **QUICK)
    assert "Misdeclared" not in set(vgosl.runs().method)
