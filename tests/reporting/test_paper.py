"""`style="paper"` writes a bare table and a vector figure, and shows only comparable published scores."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import matplotlib.pyplot as plt
import pytest

import vgosl
from vgosl.reporting.output import save_figure
from vgosl.reporting.run_sets import train_rows

TINY = {"backbone": "test_vit", "pretrained": False, "epochs": 1, "max_steps": 2}
TWO_COLUMN_PAPER = r"""\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}
\setlength\textwidth{6.875in}\setlength\columnsep{0.3125in}
\begin{document}See \ref{tab:my_table}.\setcounter{table}{6}
\begin{table}\caption{Results.}\centering\small\input{my_table}\end{table}
\begin{figure}\includegraphics{curve}\caption{A curve.}\end{figure}\end{document}"""


@pytest.fixture(autouse=True)
def reports(tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_REPORTS", str(tmp_path))


@pytest.fixture(scope="module")
def run():
    return vgosl.train("baseline", profile="demo", **TINY)


def relabel_as_market(run, query_count=3368, rerank=False, **fields):
    "Return `run` as if it had an mAP of 96% on Market-1501."
    result = run.results["demo"] | {"rerank": rerank, "notes": []}
    result |= {"skipped": query_count - len(result["queries"]["ap"]), "means": result["means"] | {"mAP": 0.96}}
    config = replace(run.config, **{"dataset": "market1501", "tests": ("market1501",)} | fields)
    return replace(run, config=config, results={"market1501": result})


def save_table(run, name="Mine"):
    directory = vgosl.table({name: run}, published="extra").save("my_table", style="paper")
    return (directory / "my_table.tex").read_text(encoding="utf-8")


def save_curve(**options):
    figure, ax = plt.subplots()
    ax.plot([0, 1])
    ax.set(xlabel="Threshold")
    plt.close(figure)
    return figure, save_figure(figure, "curve", train_rows({}, "demo"), style="paper", **options)


def test_table_ranks_ours_with_the_published_methods(run):
    text = save_table(relabel_as_market(run))
    lines = [line for line in text.splitlines() if not line.startswith("%")]
    assert lines[0] == r"\label{tab:my_table}%" and re.findall(r"\\begin\{(\w+)", text) == ["tabular"]
    assert r"OSNet x1.0 & ImageNet & 94.2 & 82.6 \\" in lines
    assert r"PersonViT-B & LUPerson & \textbf{97.6} & 95.0 \\" in lines
    assert (
        lines[-3].startswith("Mine &") and lines[-3].endswith(r"\textbf{96.0} \\") and "{Market-1501}" in text
    )


@pytest.mark.parametrize(
    "departure", [{"rerank": True}, {"dataset": "msmt17"}, {"init": "other.safetensors"}, {"query_count": 3000}]
)
def test_table_omits_published_scores_of_another_protocol(run, departure):
    text = save_table(relabel_as_market(run, **departure))
    assert "OSNet" not in text and re.search("omits the published scores on .*Market-1501", text)


def test_table_omits_published_scores_beside_a_substitute(run):
    result = vgosl.table({"Mine": run}, benchmark="market1501", published="table2")
    text = (result.save("mine", style="paper") / "mine.tex").read_text(encoding="utf-8")
    assert "{Synthetic}" in text and "DRL-Net" not in text


def test_unknown_style_writes_nothing(run, tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'paper'"):
        vgosl.table({"Mine": run}).save("mine", style="papers")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("columns", "points"), [(1, b"234"), (2, b"495")])
def test_figure_is_a_vector_pdf_at_column_width(columns, points):
    figure, path = save_curve(columns=columns)
    content = path.read_bytes()
    assert re.search(rb"/MediaBox \[ 0 0 (\S+)", content)[1] == points
    assert b"/Subtype /Image" not in content and b"/Type3" not in content
    assert figure.get_figwidth() == plt.rcParams["figure.figsize"][0]
    assert json.loads(path.with_suffix(".json").read_bytes())["caption"].startswith("Profile demo")


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext"
)
def test_table_and_figure_fit_a_two_column_paper(run):
    save_table(relabel_as_market(run), "50% & #1\n\\par")
    directory = save_curve()[1].parent
    (directory / "main.tex").write_text(TWO_COLUMN_PAPER)
    options = {"cwd": directory, "stdin": subprocess.DEVNULL, "text": True}
    for _ in range(2):  # the second pass resolves the reference
        assert "Overfull" not in subprocess.check_output(["pdflatex", "-halt-on-error", "main"], **options)
    printed = subprocess.check_output(["pdftotext", "-raw", "main.pdf", "-"], **options)
    assert all(text in printed for text in ("See 7.", r"50% & #1 \par", "SOLIDER Swin-B", "Threshold"))
    assert "Profile" not in printed
