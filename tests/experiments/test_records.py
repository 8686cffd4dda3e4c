"""A record replaces its run in tables, and answers requests without data or training."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import vgosl
from vgosl.data.dataset import DatasetNotFoundError
from vgosl.experiments.records import export_record, get_records_directory, use_records
from vgosl.experiments.store import open_run
from vgosl.experiments.train import train_all
from vgosl.experiments.trainer_evaluator import summarize_scores
from vgosl.retrieval.metrics import Scores

pytestmark = pytest.mark.slow
QUICK = {"profile": "demo", "backbone": "test_vit", "pretrained": False, "max_steps": 2, "device": "cpu"}
BASELINE = QUICK | {"method": "baseline", "tests": ["demo", "demo:partial"]}


@pytest.fixture(scope="module")
def run():
    return vgosl.train(**BASELINE)


def test_record_opens_with_the_values_of_its_run(run, tmp_path):
    path = export_record(run, tmp_path)
    recorded = open_run(path)
    assert path.name == f"{run.path.name}.json" and list(tmp_path.iterdir()) == [path]
    for name in ("name", "key", "seconds", "step_count", "provenance", "notes"):
        assert getattr(recorded, name) == getattr(run, name)
    assert recorded.scores.equals(run.scores) and recorded.queries("demo").equals(run.queries("demo"))
    pd.testing.assert_frame_equal(recorded.history, run.history, rtol=1e-4)
    assert str(run.path.parent) not in path.read_text()
    with pytest.raises(FileNotFoundError, match="needed to load the model"):
        recorded.load()


def test_record_of_market_size_is_under_200_kb(run, tmp_path):
    rng, results = np.random.default_rng(0), {}
    for index, count in enumerate([3368, 3368, 400, 300, 300]):
        scores = Scores(rng.random(count), rng.random(count), rng.geometric(0.3, count).astype(float), False)
        identities = pd.Series([f"{identity:04}" for identity in sorted(rng.integers(0, 750, count))])
        results[index] = run.results["demo"] | summarize_scores(scores, identities) | {"test": str(index)}
    history = pd.DataFrame(rng.random((50_000, 10))).add_prefix("column")
    history.to_csv(tmp_path / "history.csv", index=False)
    path = export_record(replace(run, path=tmp_path, results=results), tmp_path / "records")
    assert path.stat().st_size < 200_000
    assert open_run(path).results["1"]["queries"] == results[1]["queries"]


def test_table_from_records_equals_live_table_without_loading_data(tmp_path, monkeypatch):
    def build_table():
        rows = {"Baseline": {"method": "baseline"}, "SPT": {"method": "spt"}}
        return vgosl.table(rows, benchmark="occluded_duke", seeds=2, **QUICK)

    live = build_table()
    for run in live.runs.flat:
        export_record(run, tmp_path)
    monkeypatch.setattr("vgosl.experiments.train.Planner", None)
    monkeypatch.setattr("vgosl.experiments.jobs.load_dataset", None)
    with use_records(tmp_path):
        assert get_records_directory() == tmp_path
        recorded = build_table()
    assert get_records_directory() is None
    assert recorded.frame.to_csv() == live.frame.to_csv() and repr(recorded) == repr(live)
    assert recorded.runs.flat[-1].prerequisites["selector"].step_count == 2


def test_export_merges_results_and_request_selects_its_own(run, tmp_path):
    reranked = vgosl.train(**BASELINE | {"tests": ["demo"], "rerank": True})
    export_record(run, tmp_path)
    export_record(reranked, tmp_path)
    with use_records(tmp_path):
        assert vgosl.train(**BASELINE | {"tests": ["demo"]}).scores.equals(run.scores.loc[["demo"]])
        assert vgosl.train(**BASELINE | {"tests": ["demo"], "rerank": True}).scores.equals(reranked.scores)


def test_request_without_record_behaves_like_missing_data(run, tmp_path):
    export_record(run, tmp_path)
    requests = [BASELINE | {"tests": ["demo", "demo:occluded"]}, BASELINE | {"seed": 2}]
    with use_records(tmp_path):
        partial, absent = train_all(requests, missing_ok=True)
        assert list(partial.results) == ["demo"] and absent is None
        for request in [*requests, BASELINE | {"dataset": "other/directory"}]:
            with pytest.raises(DatasetNotFoundError, match="has no record of baseline"):
                vgosl.train(**request)


def test_measure_stores_its_result_for_the_record(run, tmp_path):
    value = run.measure("gate/mean", lambda run: {"seed": np.int64(run.config.seed), "pair": (0.1, 2)})
    recorded = open_run(export_record(run, tmp_path))
    assert recorded.measure("gate/mean", None) == value == {"seed": 1, "pair": [0.1, 2]}
    with pytest.raises(DatasetNotFoundError, match="no measurement 'other'"):
        recorded.measure("other", None)


def test_open_run_rejects_newer_record_and_other_json(run, tmp_path):
    path = export_record(run, tmp_path)
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format": 3}))
    with pytest.raises(ValueError, match="format 3"):
        open_run(path)
    with pytest.raises(ValueError, match="not a run record"):
        open_run(run.path / "run.json")
