"""`plot_curves` takes the loss terms from `run.json`, and plots runs that do not list them."""

import json

import matplotlib.pyplot as plt
import pytest

from vgosl.experiments.curves import plot_curves

HISTORY_CSV = "step,epoch,lr,seconds,loss,identity,mixed,triplet\n1,1,0.1,1,3,3,0.5,0\n2,1,0.1,2,2,2,0.5,0\n"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            {"loss_terms": ["identity", "triplet"]},
            {"Loss terms": ["identity", "triplet"], "Statistics": ["mixed"]},
        ),
        ({"format": 1}, {"Loss": ["loss"], "Terms and statistics": ["identity", "mixed", "triplet"]}),
    ],
)
def test_plot_curves_groups_columns_by_recorded_loss_terms(tmp_path, monkeypatch, record, expected):
    monkeypatch.setattr(plt, "show", lambda: None)
    (tmp_path / "history.csv").write_text(HISTORY_CSV)
    (tmp_path / "run.json").write_text(json.dumps(record))
    plot_curves(tmp_path)
    legends = {ax.get_title(): ax.get_legend() for ax in plt.gcf().axes if ax.get_legend()}
    plt.close()
    assert {title: [text.get_text() for text in legend.texts] for title, legend in legends.items()} == expected


def test_plot_curves_rejects_directory_without_history(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no history"):
        plot_curves(tmp_path)
