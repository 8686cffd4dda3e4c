import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace

import nbformat
import pytest

import vgosl
from vgosl.analysis.explorer import explore, load_test_set, render_panel, resolve_runs
from vgosl.analysis.retriever import Retriever

TINY = {"profile": "demo", "backbone": "test_vit", "pretrained": False, "max_steps": 2}
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
TIMEOUT = 180  # seconds, for a loaded machine
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run():
    return vgosl.train("vgosl", tests=["demo", "demo:partial"], **TINY)


def test_render_panel_escapes_labels_and_shows_scores(run):
    result = Retriever(vgosl.load_dataset("demo"), run.load()).run_query(0)
    result = replace(result, ranking=result.ranking.assign(identity='"><i>Ann'))
    html = render_panel("<i>mine</i>", result, (0.5, 1200))
    assert "<i>" not in html and "&lt;i&gt;mine" in html and "AP 50%, first match at rank 1,200" in html
    assert html.count("✔") == result.ranking.match.head(10).sum() == 10 - html.count("✘")
    assert all(f">{score:.2f}<" in html for score in result.explanation.visibility[0])


def test_load_test_set_rebuilds_the_holdout_sets():
    run = vgosl.train("baseline", holdout=0.3, precision="float32", **TINY)
    for name in ("holdout", "holdout:simulated"):
        scores = Retriever(load_test_set(run, name, {}), run.load()).scores
        assert scores.ap.mean() == pytest.approx(run.scores.mAP[name])


def test_explore_rejects_an_empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_RUNS", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="no finished run with"):
        explore()


def test_explore_requires_the_path_of_user_data(tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_RUNS", str(tmp_path / "runs"))
    crops, data = tmp_path / "<i>crops", vgosl.load_dataset("demo")
    for row in data.gallery[data.gallery.identity.isin(data.query.identity.unique()[:8])].itertuples():
        (crops / f"<i>{row.identity}").mkdir(parents=True, exist_ok=True)
        shutil.copy(row.path, crops / f"<i>{row.identity}")
    vgosl.train("baseline", dataset=crops, batch_identities=2, **TINY)
    explorer = explore()
    assert "explore(data=" in explorer.status.value and "<i>" not in explorer.status.value
    assert not explorer.view.value
    explorer = explore(data=crops)
    assert "✔" in explorer.view.value and "<i>" not in explorer.view.value + explorer.status.value


def test_resolve_runs_skips_corrupt_runs(run, tmp_path, monkeypatch):
    shutil.copytree(run.path, tmp_path / run.path.name)
    (shutil.copytree(run.path, tmp_path / "corrupt") / "run.json").write_text("{")
    monkeypatch.setenv("VGOSL_RUNS", str(tmp_path))
    assert list(resolve_runs(None)) == [run.path.name]


def test_resolve_runs_labels_runs_by_differing_values(run):
    assert list(resolve_runs([run, vgosl.train("vgosl", seed=2, tests=(), **TINY)]))[1].endswith(" · seed=2")


def test_explore_rejects_a_model(run):
    with pytest.raises(TypeError, match="not VGOSL"):
        explore(run.load())


@contextmanager
def open_jupyterlab(playwright, directory, code):
    "Yield a page on which JupyterLab has run `code`. The server binds to loopback and writes to `directory`."
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=kernel)
    nbformat.write(notebook, directory / "explore.ipynb")
    names = [
        "JUPYTER_CONFIG",
        "JUPYTER_DATA",
        "JUPYTER_RUNTIME",
        "JUPYTERLAB_SETTINGS",
        "JUPYTERLAB_WORKSPACES",
    ]
    env = os.environ | {f"{name}_DIR": str(directory / name) for name in names}
    env |= {"IPYTHONDIR": str(directory / "ipython"), "JUPYTER_TOKEN": secrets.token_hex()}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command += ["--expose-app-in-browser", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with (directory / "server.log").open("w") as log:
        server = subprocess.Popen(
            command, cwd=directory, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + TIMEOUT
        while "is running at" not in (log := (directory / "server.log").read_text()):
            assert server.poll() is None and time.monotonic() < deadline, log
            time.sleep(0.2)
        (record,) = (directory / "JUPYTER_RUNTIME").glob("jpserver-*.json")
        port = json.loads(record.read_text())["port"]
        with (
            playwright.sync_playwright() as driver,
            driver.chromium.launch(executable_path=CHROMIUM) as browser,
        ):
            page = browser.new_page(viewport={"width": 1400, "height": 1000})
            page.set_default_timeout(TIMEOUT * 1000)
            playwright.expect.set_options(timeout=TIMEOUT * 1000)
            page.goto(f"http://127.0.0.1:{port}/doc/tree/explore.ipynb?token={env['JUPYTER_TOKEN']}")
            page.wait_for_function(
                "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
            )
            page.evaluate(
                "jupyterapp.shell.collapseLeft(); void jupyterapp.commands.execute('notebook:run-all-cells')"
            )
            page.locator(".vgosl-row section, .jp-RenderedText[data-mime-type$=error]").first.wait_for()
            yield page
    finally:
        server.terminate()
        server.wait()


def drag_slider(page, name, fraction):
    "Drag the handle of the slider `name` to `fraction` of its track."
    slider = page.locator(".widget-slider", has_text=name)
    track = slider.locator(".noUi-base").bounding_box()
    slider.locator(".noUi-handle").hover()
    page.mouse.down()
    page.mouse.move(track["x"] + fraction * track["width"], track["y"], steps=3)
    page.mouse.up()


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on the PATH")
def test_explorer_responds_to_browser_input(run, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    dpm = vgosl.train("dpm", tests=["demo", "demo:partial"], **TINY)
    runs, expect = {"<i>Ours</i>": str(run.path), "DPM": str(dpm.path)}, playwright.expect
    with open_jupyterlab(playwright, tmp_path, f"import vgosl\nvgosl.explore({runs!r})") as page:
        panels = page.locator(".vgosl-row section")
        assert panels.count() == 2, page.locator(".jp-OutputArea").inner_text()
        expect(panels.first).to_contain_text("<i>Ours</i>")
        expect(panels.last).to_contain_text("no gate")
        expect(panels.first.locator(".result img")).to_have_count(10)
        assert panels.first.bounding_box()["y"] == panels.last.bounding_box()["y"]

        shown = [panels.first.locator(".gate"), panels.first.locator(".result").first]
        before = [each.inner_html() for each in shown]
        drag_slider(page, "Height", 0.9)
        for each, old in zip(shown, before, strict=True):
            expect(each).not_to_have_js_property("innerHTML", old)

        page.get_by_label("Occluder").select_option("none")
        page.get_by_label("Test set").select_option("demo:partial")
        expect(panels.last).to_contain_text(f"mAP {dpm.scores.mAP['demo:partial']:.1%}")
        page.get_by_label("Worst").select_option(index=0)
        expect(page.get_by_text(f"Query {run.queries('demo:partial').ap.idxmin()} shows")).to_be_visible()

        page.get_by_label("Beside").select_option("no other run")
        expect(panels).to_have_count(1)
