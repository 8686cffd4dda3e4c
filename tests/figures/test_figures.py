import json

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import normalize

from vgosl.analysis.explain import make_part_masks
from vgosl.figures.context import FigureContext
from vgosl.figures.curves import Sweep, plot_sweeps
from vgosl.figures.patch_transfer import TransferBatch, plot_rolling
from vgosl.figures.retrieval import describe_query
from vgosl.reporting.run_sets import train_rows

TINY = {"backbone": "test_vit", "pretrained": False, "epochs": 1, "max_steps": 2}
pytestmark = pytest.mark.slow


def train_methods(**methods):
    rows = {name: {"method": method} for name, method in methods.items()}
    return train_rows(rows, "demo", seeds=1, overrides=TINY, benchmark="occluded_duke")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def context():
    return FigureContext(train_methods(Baseline="baseline", VGOSL="vgosl"))


@pytest.fixture(scope="module")
def transfers():
    return TransferBatch(FigureContext(train_methods(SPT="spt")))


def test_context_rejects_a_row_without_runs():
    runs = train_methods(Baseline="baseline")
    runs["Missing"] = []
    with pytest.raises(ValueError, match="no trained model"):
        FigureContext(runs)


def test_get_gated_model_rejects_a_baseline(context):
    with pytest.raises(ValueError, match="pvm and obs on"):
        context.get_gated_model("Baseline")


def test_part_masks_are_horizontal_stripes(context):
    assert make_part_masks(context.models["VGOSL"])[1].nonzero()[0].tolist() == [2] * 4 + [3] * 4


def test_describe_query_matches_the_part_features(context):
    model, test = context.models["VGOSL"], context.test
    for case in (describe_query(context, row) for row in context.queries[:4]):
        frame = pd.concat([test.query.iloc[[case["query"]]], test.gallery.iloc[case["rivals"]]])
        assert list(frame.identity == frame.identity.iloc[0]) == [True, True, False]
        trunk = model.backbone.forward_trunk(model.backbone.embed_tokens(*context.load_inputs("VGOSL", frame)))
        part = model.get_test_feature(f"part{case['part']}", model.part_branch(trunk)[:, case["part"]])
        part = normalize(part).detach()
        assert torch.cdist(part[:1], part[1:])[0].tolist() == pytest.approx(case["part_distances"], abs=0.02)


def test_plot_rolling_reports_the_oiou_of_each_shift(transfers):
    for case in plot_rolling(transfers.context)[1]["values"]["candidates"]:
        target, donor = (transfers.masks[case[role]].numpy() for role in ("target", "donor"))
        expected = [(np.roll(target, shift, 1) & donor).sum() / max(1, donor.sum()) for shift in range(4)]
        assert case["oiou_by_shift"] == pytest.approx(expected)


def test_select_pairs_returns_distinct_images_with_eligible_pairs_first(transfers):
    pairs = transfers.select_pairs(8)
    assert pairs.target.is_unique and pairs.donor.is_unique and pairs.eligible.is_monotonic_decreasing


@pytest.mark.parametrize("eligible", [True, False])
def test_caption_counts_ineligible_pairs(transfers, eligible):
    note = transfers.make_metadata("", transfers.select_pairs(8).assign(eligible=eligible))["notes"][0]
    assert ("would not" in note) == ("8 shown here would not be mixed" in note) == (not eligible)


def test_transfer_batch_rejects_a_run_without_a_selector():
    with pytest.raises(ValueError, match="trained without one"):
        TransferBatch(FigureContext(train_methods(Baseline="baseline")))


def test_plot_sweeps_gives_no_verdict_for_one_seed():
    runs = train_methods(Baseline="baseline", VGOSL="vgosl")
    _, metadata = plot_sweeps(runs, [Sweep("Parts", {"4": "VGOSL"}, chosen="4")], "Baseline")
    assert {point["baseline_verdict"] for point in metadata["values"]["points"]} == {"no verdict"}
    assert "no verdict" in metadata["notes"][0] and json.dumps(metadata["values"], allow_nan=False)
