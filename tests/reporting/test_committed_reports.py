"""The committed tables, and the values in the documentation, equal what `make tables` writes."""

import shutil
from pathlib import Path

import pytest

from vgosl.reporting.batch import find_notebooks, make_tables
from vgosl.reporting.doc_markers import render_documents
from vgosl.reporting.output import read_report_records

ROOT = Path(__file__).parents[2]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.mark.slow
def test_committed_tables_equal_those_generated_from_records(tmp_path, monkeypatch):
    reports = shutil.copytree(ROOT / "reports", tmp_path / "reports")
    for directory in reports.glob("*/"):
        for name, record in read_report_records(directory).items():
            if f"{name}.tex" in record["files"]:
                for file in [*record["files"], f"{name}.json"]:
                    (directory / file).unlink()
    monkeypatch.setenv("VGOSL_REPORTS", str(reports))
    for name in ("DATA_ROOT", "RUNS", "CACHE"):
        monkeypatch.setenv(f"VGOSL_{name}", str(tmp_path / "empty"))

    directories = [index.parent for index in make_tables(find_notebooks(tables=True))]
    assert reports / "cpu" in directories
    for directory in directories:
        actual, expected = read_files(directory), read_files(ROOT / "reports" / directory.name)
        stale = sorted(name for name in actual | expected if actual.get(name) != expected.get(name))
        assert not stale, f"These files in reports/{directory.name} are stale. Run `make tables`."


def test_documentation_values_equal_the_reports():
    assert not list(render_documents(ROOT, ROOT / "reports")), "These files are stale. Run `make tables`."
