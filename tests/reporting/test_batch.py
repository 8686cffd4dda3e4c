import os

import nbformat
import pytest

from vgosl.reporting.batch import check_parameters, find_notebooks, make_reports, run_notebook


def make_namespace(injected):
    "Return the globals of a kernel that has run a parameters cell and then the `injected` one."
    namespace = {"In": ["", "profile = None\nplan = False\noverrides = {}", f"# Parameters\n{injected}"]}
    exec("\n".join(namespace["In"]), namespace)
    return namespace


@pytest.mark.parametrize(
    ("injected", "message"),
    [
        ("profil = 'cpu'", "Did you mean 'profile'"),
        ("plan = 'false'", "-p plan False"),
        ("overrides = '{epochs: 1}'", "-y 'overrides: "),
        ("plan = 'no'", "must be True or False"),
    ],
)
def test_check_parameters_rejects_only_invalid_parameters(injected, message):
    check_parameters(make_namespace("profile = 'cpu'\nplan = True\noverrides = {'epochs': 1}"))
    with pytest.raises(ValueError, match=message):
        check_parameters(make_namespace(injected))


def test_find_notebooks_suggests_the_nearest_name():
    with pytest.raises(ValueError, match="Did you mean 'table4'"):
        find_notebooks("tabel4")


def test_find_notebooks_treats_an_empty_string_as_the_default():
    assert find_notebooks("") == find_notebooks()


@pytest.fixture
def notebooks(tmp_path, monkeypatch):
    "A failing notebook, one with missing data, and a working one."
    monkeypatch.setenv("VGOSL_REPORTS", str(tmp_path))
    monkeypatch.setenv("EXECUTED_PROFILE", "")
    sources = {
        "failing": "1 / 0",
        "missing": "from vgosl.data.dataset import DatasetNotFoundError\nraise DatasetNotFoundError('No data.')",
        "working": "import os\nos.environ['EXECUTED_PROFILE'] = profile",
    }
    for name, source in sources.items():
        parameters = nbformat.v4.new_code_cell("profile = overrides = None", metadata={"tags": ["parameters"]})
        notebook = nbformat.v4.new_notebook(cells=[parameters, nbformat.v4.new_code_cell(source)])
        nbformat.write(notebook, tmp_path / f"{name}.ipynb")
    return {name: tmp_path / f"{name}.ipynb" for name in sources}


def test_make_reports_continues_after_a_failure(notebooks, tmp_path):
    with pytest.raises(RuntimeError, match="failing: Failed with ZeroDivisionError"):
        make_reports(notebooks, profile="cpu")
    assert os.environ["EXECUTED_PROFILE"] == "cpu"
    assert "| missing |  | **Not run" in (tmp_path / "cpu/README.md").read_text()

    del notebooks["failing"]
    assert "failing" not in make_reports(notebooks, profile="cpu").read_text()


def test_make_reports_raises_if_every_report_lacks_data(notebooks):
    with pytest.raises(RuntimeError, match="missing: Not run"):
        make_reports({"missing": notebooks["missing"]}, profile="cpu")


def test_run_notebook_rejects_an_unknown_parameter(notebooks):
    with pytest.raises(ValueError, match="Did you mean 'profile'"):
        run_notebook(notebooks["working"], profil="cpu")
