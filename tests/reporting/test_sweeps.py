"""A sweep plots its runs' scores at the swept values."""

import json
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pytest

import vgosl
from vgosl.experiments.train import dry_run

TINY = {"backbone": "test_vit", "pretrained": False, "epochs": 1, "max_steps": 2, "benchmark": "market1501"}


@pytest.fixture(scope="module")
def sweep():
    return vgosl.run_sweep("baseline", lr=np.array([1e-3, 1e-4, 3e-4]), profile="demo", **TINY)


def get_first_axes(sweep):
    plt.close(figure := sweep.plot())
    return figure.axes[0]


@pytest.mark.slow
def test_plot_has_the_scores_at_their_numeric_positions(sweep):
    expected = sorted([run.config.lr, 100 * run.scores.mAP["demo"]] for run in sweep.table.runs.flat)
    ax = get_first_axes(sweep)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), expected)
    assert (ax.get_xlabel(), ax.get_xscale()) == ("lr", "linear")


@pytest.mark.slow
def test_values_that_span_two_decades_have_a_log_axis(sweep):
    assert (
        get_first_axes(
            replace(sweep, values=dict(zip(sweep.values, [1e-5, 1e-4, 1e-2], strict=True)))
        ).get_xscale()
        == "log"
    )


@pytest.mark.slow
def test_other_values_are_unconnected_categories(sweep):
    ax = get_first_axes(replace(sweep, values=dict(zip(sweep.values, [None, 0.3, "$a$"], strict=True))))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["None", "0.3", "$a$"]
    assert ax.lines[0].get_linestyle() == "None"


@pytest.mark.slow
def test_save_writes_table_and_plot_without_naming_a_paper(sweep, tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_REPORTS", str(tmp_path))
    directory = sweep.save("lr")
    points = json.loads((directory / "lr_plot.json").read_bytes())["values"]["points"]
    assert [point["value"] for point in points] == [1e-3, 1e-4, 3e-4] and (directory / "lr_plot.png").is_file()
    assert "lr=0.0003" in (text := (directory / "lr.md").read_text(encoding="utf-8")) and "paper" not in text


def test_lists_of_datasets_and_tuples_are_not_swept():
    with dry_run() as requests:
        vgosl.run_sweep(epochs=range(1, 3), tests=["demo", "demo:partial"], image_size=(64, 32), seeds=2)
    assert [(x["epochs"], x["seed"]) for x in requests] == [(1, 1), (1, 2), (2, 1), (2, 2)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": 0.1}, "got none"),
        ({"lr": [0.1, 0.2], "image_size": [64, 32]}, "got lr and image_size"),
        ({"lr": []}, "at least one value"),
        ({"margin": [1, 1.0]}, "no duplicates"),
        ({"seed": [1, 2]}, "seeds="),
        ({"margn": [1, 2]}, "Did you mean 'margin'"),
        ({"flip": [0, 2]}, "flip=2 is not allowed"),
    ],
)
def test_run_sweep_rejects_invalid_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        vgosl.run_sweep("baseline", **settings)
