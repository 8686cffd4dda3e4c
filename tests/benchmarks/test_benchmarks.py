import json
import multiprocessing
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch

import vgosl
from vgosl.benchmarks import cases
from vgosl.benchmarks.reference import iter_reference_steps
from vgosl.benchmarks.report import Row, read_rows, update_report
from vgosl.benchmarks.suite import run_benchmarks, select_cases
from vgosl.benchmarks.timing import repeat_call, run_interleaved

REPORTS = Path(__file__).parents[2] / "reports/benchmarks"


@pytest.mark.slow
def test_run_interleaved_reports_a_failure_and_stops_all_processes():
    candidates = {"good": partial(repeat_call, int), "bad": partial(repeat_call, partial(int, "x"))}
    with pytest.raises(RuntimeError, match=r"(?s)'bad' failed.*invalid literal"):
        run_interleaved(candidates, repeats=1)
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_reference_steps_update_every_weight_matrix():
    overrides = {"method": "dpm-spt", "profile": "demo", "backbone": "test_vit", "device": "cpu"}
    model = cases.create_untrained_model(overrides | {"max_steps": 2, "batch_identities": 2}, reference=True)
    before = {name: x.clone() for name, x in model.named_parameters() if x.requires_grad and x.ndim > 1}
    assert len(list(iter_reference_steps(model, vgosl.load_dataset("demo").train, workers=0))) == 2
    assert not [name for name, old in before.items() if torch.equal(old, model.get_parameter(name))]


@pytest.mark.slow
def test_ranking_candidates_give_equal_scores(tmp_path):
    (row,) = cases.measure_ranking(False, cases.BenchmarkContext(tmp_path, repeats=2, scale=0.1))
    assert len(row.ratios) == 2 and row.values["score gap"] < 0.01


def test_scripts_call_every_public_function():
    code = " ".join(code for _, code in [*cases.SMALL_SCRIPT, *cases.make_large_script(100)])
    assert not [name for name in vgosl.__all__ if name != "Method" and f"vgosl.{name}(" not in code]


@pytest.mark.slow
def test_large_script_runs():
    assert len(cases.time_script(cases.make_large_script(400))) == 7


def test_select_cases_suggests_the_nearest_name():
    with pytest.raises(ValueError, match="Did you mean 'rerank'"):
        select_cases("re-rank")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"repeats": 0}, "positive integer"),
        ({"repeats": "3"}, "positive integer"),
        ({"scale": 2}, "at most 1"),
        ({"overrides": {"device": "cpu"}}, "cannot set device"),
        ({"overrides": {"strid": 8}}, "Did you mean 'stride'"),
        ({"model": "no such run"}, "no such run"),
    ],
)
def test_run_benchmarks_rejects_invalid_arguments(arguments, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        run_benchmarks("import", **arguments)


def test_update_report_migrates_format_1(tmp_path):
    old = {"name": "embed/cuda/vgosl", "job": "drawn features", "ours": [1.0], "stock": [2.0], "images": 8}
    old |= {"our_gigabytes": 3.0, "stock_gigabytes": 4.0, "peak_share": 0.5, "notes": ["stock workers: 8"]}
    old |= {"values": {"share waiting": 0.2, "stock's": 0.7}, "targets": {"share waiting": ["≤", 0.02]}}
    record = {"format": 1, "files": [], "overrides": {}, "rows": [old | {"made": {"date": "May"}}]}
    (tmp_path / "cuda.json").write_text(json.dumps(record))
    update_report(tmp_path, "cuda", [Row("rank", "", [1], [3], provenance={"date": "June"})], [])
    values, targets = {"data wait": 0.2, "reference data wait": 0.7}, {"data wait": ["≤", 0.02]}
    expected = Row("embed/cuda/vgosl", "synthetic features", [1], [2], 3, 4, 8, 0.5, values, targets)
    expected.notes, expected.provenance = ["reference workers: 8"], {"date": "May"}
    assert read_rows(tmp_path, "cuda")[0] == expected
    assert pd.read_csv(tmp_path / "cuda.csv").ratio.tolist() == [2, 3]


@pytest.mark.parametrize("machine", ["cpu-bf16", "cpu-float32", "cuda"])
def test_committed_reports_match_their_records(machine, tmp_path):
    update_report(tmp_path, machine, read_rows(REPORTS, machine), [])
    for name in (f"{machine}.md", f"{machine}.csv"):
        assert (tmp_path / name).read_bytes() == (REPORTS / name).read_bytes()
