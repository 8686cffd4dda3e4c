"""Tables state how their scores were produced, and keep published scores apart from substitute test sets."""

from dataclasses import replace

import pandas as pd
import pytest
from bs4 import BeautifulSoup

import vgosl
from vgosl.methods.registry import configure
from vgosl.reporting.provenance import find_departures
from vgosl.reporting.rendering import to_html, to_latex, to_markdown, to_text
from vgosl.reporting.run_sets import train_rows
from vgosl.reporting.tables import build_comparison_table, measure_runs, table

TINY = {"backbone": "test_vit", "pretrained": False, "epochs": 1, "max_steps": 2}
ROWS = {"Baseline": {"method": "baseline"}, "VGOSL": {"method": "vgosl"}}


@pytest.fixture(scope="module")
def run():
    return vgosl.train("vgosl", profile="demo", **TINY)


@pytest.fixture(autouse=True)
def reports(tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_REPORTS", str(tmp_path))


def render_lines(result):
    "Return the lines of `result` in each output format."
    renderers = {"text": to_text, "markdown": to_markdown, "latex": to_latex}
    lines = {name: render(result.document).splitlines() for name, render in renderers.items()}
    lines["html"] = [row.text for row in BeautifulSoup(to_html(result.document), "html.parser").find_all("tr")]
    return lines | {"csv": (result.save("example") / "example.csv").read_text(encoding="utf-8").splitlines()}


def relabel_test_set(run, name):
    "Return `run` with one test set, called `name`, on which it scores 12.3 mAP."
    result = run.results["demo"]
    result = result | {"means": result["means"] | {"mAP": 0.123}}
    return replace(run, config=replace(run.config, profile="cpu", tests=(name,)), results={name: result})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"baseline": "Basline"}, "Did you mean 'Baseline'"),
        ({"metrics": ["rank_1"]}, "Did you mean 'rank1'"),
        ({"epoch": 2}, "Did you mean 'epochs'"),
        ({"benchmark": "occluded-duke"}, "Did you mean 'occluded_duke'"),
        ({"rows": {}}, "rows must map"),
    ],
)
def test_table_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        table(**{"rows": ROWS} | arguments)


def test_path_row_shows_only_the_requested_benchmark(run):
    assert list(table({"Earlier": run.path}, benchmark="partial_reid").frame.test) == ["demo:partial"]


@pytest.mark.slow
def test_holdout_replaces_the_test_sets():
    frame = table({"Baseline": ROWS["Baseline"]}, profile="demo", holdout=0.2, **TINY).frame
    assert set(frame.status) == {"run"}
    assert frame.test.str.startswith("holdout").all()


@pytest.mark.parametrize("source", ["path", "row", "overrides"])
def test_caption_names_every_departure(source, run):
    row = {"path": run.path, "row": ROWS["VGOSL"] | TINY, "overrides": ROWS["VGOSL"]}[source]
    result = table({"Mine": row}, "demo", overrides=TINY if source == "overrides" else None)
    expected = "backbone=test_vit, pretrained=False, epochs=1, max_steps=2"
    assert result.document.caption.endswith(f"Departures from the standard recipe: all rows ({expected}).")
    assert set(result.frame.departures) == {expected}


def test_caption_attributes_a_departure_to_its_row(run):
    standard = replace(run, config=configure("vgosl", profile="demo"))
    assert "Departures" not in table({"Standard": standard}).document.caption
    assert table({"Standard": standard, "Tiny": run}).document.caption.endswith(
        "recipe: Tiny (backbone=test_vit, pretrained=False, epochs=1, max_steps=2)."
    )


def test_caption_accepts_a_method_that_is_not_imported(run):
    stored = replace(run, config=replace(run.config, method="not-imported", method_class=None))
    assert "max_steps=2" in table({"Mine": stored}).document.caption


def test_reranked_scores_are_marked(run):
    rows = {"Plain": ROWS["VGOSL"], "Mine": ROWS["VGOSL"] | {"rerank": True}}
    result = table(rows, "demo", tests=["demo"], **TINY)
    assert list(result.frame.rerank) == [False, True]
    assert "Mine (rerank=True)" in result.document.caption
    for name, lines in render_lines(result).items():
        assert name == "csv" or sum("Mine (re-ranked)" in line for line in lines) == 1
        assert not any("Plain (re-ranked)" in line for line in lines)


@pytest.mark.parametrize(("published", "score"), [("table4", "63.1"), ("table2", "70.5")])
def test_score_never_shares_a_line_with_another_datasets_published_score(published, score, run):
    rows = {"VGOSL": relabel_test_set(run, "market1501")}
    build = build_comparison_table if published == "table2" else table
    for name, lines in render_lines(build(rows, published=published)).items():
        assert any("12.3" in line for line in lines) and any(score in line for line in lines), name
        assert not any("12.3" in line and score in line for line in lines), name


def test_score_shares_a_line_with_the_same_datasets_published_score(run):
    result = table({"VGOSL": relabel_test_set(run, "occluded_duke")}, published="table4")
    for name, lines in render_lines(result).items():
        assert any("12.3" in line and "63.1" in line for line in lines), name


def test_comparison_table_lists_published_and_extra_rows(run):
    frame = build_comparison_table({"VGOSL": run}, published="table3").frame
    assert list(frame.status) == ["run"] + ["published"] * 8
    assert frame.rank1[1:].isna().all()
    assert list(frame.published_rank1.iloc[[1, -1]]) == [58.8, 84.0]

    frame = build_comparison_table({"VGOSL": run}, published="table1").frame
    assert list(frame.row[frame.row.str.endswith("†")]) == ["PASS †", "PersonViT-B †", "KPR (SOLIDER) †"]
    assert list(frame.query("row == 'VGOSL'").published_mAP.dropna()) == [63.1, 81.3]


def test_tables_name_the_training_device_of_the_run(run, monkeypatch):
    provenance = run.provenance | {"device": "NVIDIA H100", "precision": "float16", "commit": "abcdef123"}
    monkeypatch.setattr(type(run), "provenance", provenance)
    for result in (table({"a": run}), measure_runs(train_rows({"a": run}), lambda _: {"x": 1.0}, "Title")):
        directory = result.save("example")
        for suffix in ("md", "tex", "csv", "json"):
            assert "NVIDIA H100 in float16" in (directory / f"example.{suffix}").read_text(encoding="utf-8")
        assert "Commit abcdef1." in (directory / "example.md").read_text(encoding="utf-8")


def test_table_shows_map_without_cameras(run):
    result = table({"VGOSL": run})
    (column,) = [x for x in result.document.panels[0].columns if x.title == "mAP without cameras"]
    assert column.cells[0] == f"{100 * run.scores.mAP_without_cameras['demo']:.1f}"
    assert pd.notna(result.frame.mAP_without_cameras[0])


def test_size_is_a_departure_without_its_values():
    config = configure("vgosl-fast", profile="cpu", size="medium", epochs=3)
    assert find_departures(config) == {"size": "medium", "epochs": 3}
