import pytest

from vgosl.reporting.layout import build_published_panel
from vgosl.reporting.published import load_extra, load_published


def test_published_tables_have_the_papers_row_counts():
    names = [f"table{n}" for n in range(1, 7)] + [f"spt_table{n}" for n in range(1, 6)]
    assert [load_published(name).row.nunique() for name in names] == [18, 17, 8, 4, 6, 5, 4, 6, 4, 17, 17]


def test_load_published_suggests_the_nearest_name():
    with pytest.raises(ValueError, match="Did you mean 'table4'"):
        load_published("tabel4")


def test_load_extra_reads_a_spreadsheet_export(tmp_path):
    text = "Row;Benchmark;MAP;rank1;Source\r\nNA;msmt17;61.5;-;me\r\n;;;;\r\n"
    (tmp_path / "extra_mine.csv").write_bytes(text.encode("utf-8-sig"))
    assert load_extra(tmp_path)[["row", "mAP"]].to_numpy().tolist() == [["NA †", 61.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("row,benchmark,rank_1,source\na,msmt17,1,me", "Did you mean 'rank1'"),
        ("row,benchmark,mAP,source\na,msmt,1,me", "Did you mean 'msmt17'"),
        ("row,benchmark,mAP\na,msmt17,1", "a source"),
        ("row,benchmark,mAP,source\na,msmt17,1,Doe, 2026", "quotes"),
        ("row,benchmark,mAP,source\na,msmt17,high,me", "high"),
        ("row,benchmark,mAP,source\na,msmt17,615,me", "percentages"),
        ("row,benchmark,mAP,source\na,msmt17,1,me\na,msmt17,2,me", "twice"),
        ("", "Cannot read"),
    ],
)
def test_load_published_rejects_an_invalid_file(text, message, tmp_path):
    (tmp_path / "mine.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_published(tmp_path / "mine.csv")


def test_published_panel_marks_the_best_of_each_metric():
    method, venue, rank1, rank3 = build_published_panel(load_published("table3")).columns
    assert [method.cells[index] for index in (*rank1.bold, *rank3.bold)] == ["POFR", "VGOSL"]
    assert (venue.cells[3], rank3.cells[3]) == ("NCA’22", "–")
