"""The LaTeX that we write compiles, fits the page and prints users' text literally."""

import shutil
import subprocess

import pytest

from vgosl.reporting.rendering import Column, Panel, ReportDocument, make_number_column, to_latex

pytestmark = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext"
)

SPECIAL_TEXTS = [
    r"\input{x} 100% & #1 $2",
    "=a|b<c>d",
    "[x] *y*",
    "a--b",
    'β λ Ω α₁ ± × é ñ ő ą þ 人 ~ ^ " _ †\nnext',
]
PAPER = r"""\documentclass{article}\usepackage{amssymb,booktabs,graphicx}
\begin{document}\input{table}\input{table}The end.\end{document}"""


@pytest.mark.slow
@pytest.mark.parametrize("main", ["table", "paper"])
def test_latex_compiles_alone_and_inside_a_paper(main, tmp_path):
    wide = [
        make_number_column(f"Rank-{k}", range(5), "a_b", spread=[0.5] * 5, best_within="aabbb")
        for k in range(8)
    ]
    panels = [
        Panel("50%", [Column("Row", SPECIAL_TEXTS), Column("#", "✓–✓–✓", align="center")]),
        Panel("", [Column("Row", SPECIAL_TEXTS), *wide], sections=["[a_1]"] * 2 + ["b%"] * 3),
    ]
    document = ReportDocument("my_table", "100% of a&b", panels, SPECIAL_TEXTS)
    (tmp_path / "table.tex").write_text(to_latex(document), encoding="utf-8")
    (tmp_path / "paper.tex").write_text(PAPER)

    def run_command(*command):
        process = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True)
        assert process.returncode == 0, process.stdout
        return process.stdout.decode(errors="replace")

    assert "Overfull" not in run_command("pdflatex", "-halt-on-error", main)
    printed = run_command("pdftotext", "-raw", f"{main}.pdf", "-")
    assert all(text in printed for text in SPECIAL_TEXTS[:4])
    assert ("The end." in printed) == (main == "paper")
