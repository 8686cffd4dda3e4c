"""Runs every run notebook at a tiny size, and plans the full-size profiles without their data."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import vgosl
from vgosl.data.dataset import DatasetNotFoundError
from vgosl.data.loading import load_dataset
from vgosl.experiments.records import export_record
from vgosl.methods.baseline import Baseline
from vgosl.methods.registry import configure
from vgosl.reporting.batch import find_notebooks, make_records, make_tables, run_notebook
from vgosl.reporting.tables import table

NBS = Path(__file__).parents[2] / "nbs"
NAMES = sorted(
    {path.stem.removeprefix("run_") for path in NBS.glob("run_*.ipynb")}
    - {"all", "benchmarks", "clustering", "tracking"}
)
TINY = {"backbone": "test_vit", "pretrained": False, "epochs": 1, "max_steps": 2}
TIMED = ("fast", "table6")
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def reports(tmp_path, monkeypatch):
    "An empty reports directory and an empty data root."
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VGOSL_REPORTS", str(tmp_path / "reports"))
    monkeypatch.setenv("VGOSL_DATA_ROOT", str(tmp_path / "data"))
    yield tmp_path / "reports"
    plt.close("all")


def run_report(name, **parameters):
    return run_notebook(NBS / f"run_{name}.ipynb", **{"profile": "demo", "overrides": TINY} | parameters)


def run_papermill(*parameters):
    "Run Table 4 through the papermill command with `parameters`."
    command = [sys.executable, "-m", "papermill", NBS / "run_table4.ipynb", "table4.ipynb", *parameters]
    environment = os.environ | {"JUPYTER_PATH": str(Path(sys.prefix, "share/jupyter"))}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "encoding": "utf-8"}
    return subprocess.run(command, env=environment, **options)


def regenerate_from_records(name, reports, monkeypatch):
    "Export the records of table `name`, and check that they alone give the same files again."

    def read_files():
        return {path.name: path.read_bytes() for path in (reports / "demo").iterdir()}

    notebooks, empty = find_notebooks(name), reports.parent / "empty"
    make_records(notebooks, profile="demo", overrides=TINY)
    with monkeypatch.context() as patch:
        patch.setenv("VGOSL_RUNS", str(empty))
        patch.setenv("VGOSL_CACHE", str(empty))
        if name in TIMED:
            make_tables(notebooks, TINY, timings=True)
        expected = read_files()
        for file in expected:
            if not file.startswith("fast_time"):  # A figure, which is only written with new timings
                (reports / "demo" / file).unlink()
        make_tables(notebooks, TINY)
    assert read_files() == expected
    assert not empty.exists()


@pytest.mark.parametrize("name", NAMES)
def test_notebook_writes_its_report(name, reports, monkeypatch):
    if name in find_notebooks(tables=True):
        regenerate_from_records(name, reports, monkeypatch)
    else:
        run_report(name)
    directory = reports / "demo"
    record = json.loads((directory / f"{name}.json").read_bytes())
    assert record["overrides"] == TINY
    for expected in ("standard recipe", "max_steps=2", "1 seed (1)", "Training device: "):
        assert expected in record["caption"]
    if commit := record["runs"][0]["machine"]["commit"]:
        for file in (file for file in record["files"] if file.endswith((".md", ".tex"))):
            assert f"Commit {commit[:7]}" in (directory / file).read_text(encoding="utf-8")
    if name in TIMED:
        notes = " ".join(record["notes"])
        assert "were measured on cpu" in notes and ("Minutes are estimated" in notes) == (name == "fast")
    assert record["files"] and all((directory / file).stat().st_size for file in record["files"])
    for path in directory.iterdir():
        for local_path in (os.environ["VGOSL_RUNS"], os.environ["VGOSL_CACHE"], reports, NBS.parent):
            assert f"{local_path}/".encode() not in path.read_bytes()

    if "table" in name:
        lines = pd.read_csv(directory / f"{name}.csv")
        assert "not run" not in set(lines.status)
        assert lines.query("status == 'run'").mAP.between(0, 100).all()
        measured = lines.query("status == 'run'").row
        published = pd.read_csv(NBS.parent / f"data_manifests/published/{name}.csv").row
        assert set(published) <= set(lines.dropna(subset="published_source").row)
        assert set(measured) & set(published)
        if shutil.which("pdflatex"):
            log = subprocess.check_output(["pdflatex", "-halt-on-error", directory / f"{name}.tex"], input=b"")
            assert b"Overfull" not in log and b"too large" not in log


def test_table4_through_papermill(reports):
    process = run_papermill("-p", "profile", "demo", "-p", "seeds", "2", "-y", json.dumps({"overrides": TINY}))
    assert process.returncode == 0, process.stderr
    assert "Parts only (control)" in process.stderr
    assert str(Path("reports/demo/table4.{csv,md,tex,json}")) in process.stderr

    lines = pd.read_csv(reports / "demo/table4.csv").set_index(["test", "row"])
    runs = json.loads((reports / "demo/table4.json").read_bytes())["runs"]
    seeds = [100 * entry["scores"]["demo:occluded"]["mAP"] for entry in runs if entry["row"] == "VGOSL"]
    line = lines.loc["demo:occluded", "VGOSL"]
    assert (len(lines), len(runs), lines.published_mAP.max()) == (19, 10, 63.1)
    assert pd.isna(line.published_mAP)
    assert line.mAP == pytest.approx(sum(seeds) / 2, abs=1e-3)
    assert line.mAP_low <= line.mAP_gain <= line.mAP_high


def test_papermill_rejects_a_misspelled_parameter(reports):
    process = run_papermill("-p", "seed", "2", "-y", json.dumps({"overrides": TINY}))
    assert process.returncode != 0
    assert "Did you mean 'seeds'" in process.stderr
    assert not reports.exists()


def test_table4_on_own_data_keeps_the_standard_report(reports, tmp_path):
    train = load_dataset("demo").train
    crops = tmp_path / "my_crops 100%"
    for number, image in enumerate(train[train.identity.isin(train.identity.unique()[:16])].itertuples()):
        (crops / str(image.identity)).mkdir(parents=True, exist_ok=True)
        shutil.copy(image.path, crops / str(image.identity) / f"{number}{Path(image.path).suffix}")
    table({"Baseline": {"method": "baseline"} | TINY}, "cpu", empty_ok=True).save("table4")
    standard = (reports / "cpu/table4.md").read_bytes()

    run_report("table4", profile=None, overrides=TINY | {"dataset": str(crops), "device": "cpu"})
    assert (reports / "cpu/table4.md").read_bytes() == standard
    (custom,) = (reports / "cpu").glob("custom-*")
    assert set(pd.read_csv(custom / "table4.csv").test.dropna()) == {"my_crops 100%"}
    assert "camera" in (custom / "table4.md").read_text(encoding="utf-8")
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in custom.iterdir())


class Mine(Baseline):
    "A user-defined method."


def test_own_method_with_special_characters_in_its_name(reports):
    name = "=mine|<v_2> 100%"
    table({"Baseline": {"method": "baseline"}, name: {"method": Mine}}, "demo", **TINY).save("mine")
    assert f"'{name}" in set(pd.read_csv(reports / "demo/mine.csv").row)
    assert r"=mine\|&lt;v_2&gt; 100%" in (reports / "demo/mine.md").read_text(encoding="utf-8")
    assert r"v\_2\textgreater{} 100\%" in (reports / "demo/mine.tex").read_text(encoding="utf-8")
    last = json.loads((reports / "demo/mine.json").read_bytes())["runs"][-1]
    assert (last["row"], last["config"]["method"]) == (name, "Mine")


def test_missing_data_is_a_marked_cell_or_an_error(reports):
    rows = {"Baseline": {"method": "baseline"}}
    result = table(rows, "demo", tests=["demo", "partial_reid"], **TINY)
    assert list(result.frame.status) == ["run", "not run"]
    assert "not run" in str(result) and any("data: partial_reid" in x for x in result.document.notes)

    with pytest.raises(DatasetNotFoundError, match="http"):
        run_report("table4", profile="cpu")
    run_report("table6", profile="paper")
    assert set(pd.read_csv(reports / "paper/table6.csv").status) == {"not run", "published", "measured"}


def test_nothing_trains_for_a_table_that_cannot_be_scored(tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_RUNS", str(tmp_path / "runs"))
    with pytest.raises(DatasetNotFoundError):
        table({"Baseline": {"method": "baseline"}}, "demo", tests=["partial_reid"], **TINY)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("profile", ["paper", "released"])
def test_plan_without_data(profile, reports, capsys):
    runs = run_report("all", profile=profile, overrides={}, plan=True)["result"]
    assert set(runs.state) == {"no data"}
    assert {"baseline", "vgosl", "spt", "spt-selector", "dpm-spt"} <= set(runs.method)
    assert "occluded_duke" in capsys.readouterr().err
    assert not reports.exists()


def test_run_all_writes_an_index(reports):
    run_report("all", only="table3 table4 visibility")
    index = (reports / "demo/README.md").read_text(encoding="utf-8")
    assert "(table3.md)" in index and "(table4.tex)" in index and "(visibility.csv)" in index


def test_make_tables_shows_a_single_contributed_record_of_another_profile(reports):
    run = vgosl.train("vgosl", profile="demo", **TINY)
    path = export_record(run, reports / "records")
    record = json.loads(path.read_bytes())  # Relabeled, because the `paper` profile cannot train in a test
    record["config"] = configure("vgosl", profile="paper", seed=2).to_json()
    record["results"] = [record["results"][0] | {"test": "occluded_duke"}]
    record["measurements"] = {}  # Other tests share the run, and may have added some
    path.write_text(json.dumps(record))

    run_report("all", mode="tables", overrides={})
    lines = pd.read_csv(reports / "paper/table4.csv").set_index("row")
    assert lines.mAP["VGOSL"] == pytest.approx(100 * run.scores.mAP["demo"], abs=1e-3)
    assert lines.published_mAP["VGOSL"] == 63.1
    assert set(lines.status.drop("VGOSL")) == {"not run"}
    assert not (reports / "paper/spt_table1.csv").exists() and not (reports / "paper/visibility.csv").exists()


def test_make_tables_requires_records():
    with pytest.raises(FileNotFoundError, match="make records"):
        make_tables(find_notebooks("table4"))


def test_run_all_finds_every_table_and_figure():
    assert sorted(find_notebooks()) == sorted(name for name in NAMES if "table" in name or "figure" in name)


def test_benchmarks_measure_both_sides_and_keep_other_rows(reports):
    def run_benchmark_rows(only):
        overrides = {"backbone": "test_vit", "image_size": [64, 64]}
        run_notebook(NBS / "run_benchmarks.ipynb", only=only, repeats=2, scale=0.01, overrides=overrides)
        (file,) = (reports / "benchmarks").rglob("*.csv")
        assert file.parent.name.startswith("custom-")
        return pd.read_csv(file, index_col="row")

    first = run_benchmark_rows("train/paper/vgosl embed/cpu/dpm crops/cpu/8 rank rerank search")
    assert {"train/paper/vgosl", "embed/cpu/dpm", "crops/cpu/8", "rank", "rerank", "search"} <= set(first.index)
    assert ((first.ratio_low <= first.ratio) & (first.ratio <= first.ratio_high) & (first.repeats == 2)).all()
    assert (
        first[["our_gigabytes", "reference_gigabytes", "hardware", "commit", "command"]].notna().all(axis=None)
    )
    assert first.peak_fraction[["train/paper/vgosl", "embed/cpu/dpm"]].notna().all()
    assert (first["score gap"][["rank", "rerank"]] < 0.01).all()
    assert "demo" in first.job["embed/cpu/dpm"] and first.met.isna().all()

    second = run_benchmark_rows("import msmt17/rerank")
    assert set(second.index) == {*first.index, "import", "msmt17/rerank"}
    pd.testing.assert_frame_equal(second.loc[first.index], first)


def test_benchmarks_reject_a_misspelled_parameter(reports):
    with pytest.raises(ValueError, match="Did you mean 'repeats'"):
        run_notebook(NBS / "run_benchmarks.ipynb", repeat=2)
    assert not reports.exists()
