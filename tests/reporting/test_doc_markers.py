import nbformat
import pytest

from vgosl.files import write_text
from vgosl.reporting.doc_markers import render_documents, render_markers, update_documents

TABLE = """row,test,mAP,mAP_sd,mAP_gain,mAP_low,mAP_high,mAP_verdict
Baseline,mot17,55.04,0.26,,,,
"N = 4, long",mot17,56.26,,1.22,-0.31,2.74,unclear
"N = 4, long",market1501,71.0,0.3,-0.01,-1,1,unclear
"""
MARKER = "mAP <!-- cpu/table: row=Baseline, mAP -->{}<!-- / -->."


@pytest.fixture
def reports(tmp_path):
    write_text(tmp_path / "reports/cpu/table.csv", TABLE)
    write_text(tmp_path / "reports/cpu/table.md", "# Title\n\nCaption.\n\n| a |\n")
    return tmp_path / "reports"


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("row=Baseline, mAP", "55.0"),
        ("row=Baseline, mAP, sd, format=.2f", "55.04 ± 0.26"),
        ('row="N = 4, long", test=mot17, mAP, sd', "56.3"),
        ('row="N = 4, long", test=mot17, mAP_gain, interval', "+1.2 [-0.3, +2.7]"),
        ("test=market1501, mAP_gain", "+0.0"),
        ("test=market1501, mAP_verdict", "unclear"),
    ],
)
def test_inline_marker_is_replaced_with_the_value(query, expected, reports):
    template = f"See <!-- cpu/table: {query} -->{{}}<!-- / --> here."
    assert render_markers(template.format("stale"), reports) == template.format(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a <!-- cpu/table: test=mot17, mAP --><!-- / -->", "selects 2 values"),
        ("a <!-- cpu/table: row=Basline, mAP --><!-- / -->", "selects 0 values"),
        ("a <!-- cpu/table: row=Baseline, mAP_gain --><!-- / -->", "selects 0 values"),
        ("a <!-- cpu/table: row=Baseline, mAp --><!-- / -->", "Unknown column"),
        ("a <!-- cpu/table: row=Baseline --><!-- / -->", "exactly one column"),
        ("a <!-- cpu/table: row=Baseline, mAP -->1 and " + MARKER, "not closed"),
        ("<!-- report: cpu/table\nrows: a\n--><!-- /report -->", "Expected `row:"),
    ],
)
def test_invalid_marker_raises(text, message, reports):
    with pytest.raises(ValueError, match=message):
        render_markers(text, reports)


def test_markers_in_code_are_unchanged(reports):
    text = f"`{MARKER}`\n\n```\n{MARKER}\n```\n"
    assert render_markers(text, reports) == text


def test_empty_block_embeds_the_report_idempotently(reports):
    rendered = render_markers("<!-- report: cpu/table --><!-- /report -->", reports)
    assert rendered == "<!-- report: cpu/table -->\n\nCaption.\n\n| a |\n\n<!-- /report -->"
    assert render_markers(rendered, reports) == rendered


def test_update_documents_rewrites_the_readme_and_markdown_cells(reports, tmp_path, monkeypatch):
    def format_notebook(value):
        cells = [nbformat.v4.new_markdown_cell(f"# É\n{MARKER.format(value)}", id="a")]
        cells.append(nbformat.v4.new_code_cell(MARKER, id="b"))
        return nbformat.writes(nbformat.v4.new_notebook(cells=cells)) + "\n"

    write_text(tmp_path / "README.md", MARKER.format("1"))
    write_text(tmp_path / "nbs/guides/a.ipynb", format_notebook("1"))
    update_documents(tmp_path)  # The configured reports directory is another one
    assert len(render_documents(tmp_path, reports)) == 2

    monkeypatch.setenv("VGOSL_REPORTS", str(reports))
    update_documents(tmp_path)
    assert (tmp_path / "README.md").read_text() == MARKER.format("55.0")
    assert (tmp_path / "nbs/guides/a.ipynb").read_text(encoding="utf-8") == format_notebook("55.0")
    assert render_documents(tmp_path, reports) == {}
