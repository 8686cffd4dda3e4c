import pytest

from vgosl.errors import CorruptFileError, FormatVersionError
from vgosl.reporting.output import check_report_arguments, read_report_records, write_index, write_report_record

RECORD = {"files": [], "overrides": {}, "title": "Ablation", "caption": "Profile demo."}


def test_read_report_records_ignores_other_json_files(tmp_path):
    (tmp_path / "mine.json").write_text("[1]")
    assert read_report_records(tmp_path) == {}


def test_read_report_records_reads_format_1(tmp_path):
    write_report_record(tmp_path, "table4", RECORD | {"format": 1, "hardware": "cpu"})
    assert read_report_records(tmp_path)["table4"]["title"] == "Ablation"


def test_read_report_records_rejects_a_newer_format(tmp_path):
    write_report_record(tmp_path, "table4", RECORD | {"format": 99})
    with pytest.raises(FormatVersionError, match="has format 99"):
        read_report_records(tmp_path)


def test_read_report_records_names_a_truncated_file(tmp_path):
    (tmp_path / "table4.json").write_text("{")
    with pytest.raises(CorruptFileError, match=r"table4\.json"):
        read_report_records(tmp_path)


@pytest.mark.parametrize("name", ["", "../table4", "a/b", "README"])
def test_check_report_arguments_rejects_paths_and_readme(name):
    with pytest.raises(ValueError, match="plain file name"):
        check_report_arguments(name, "report")


def test_write_index_lists_failures_and_omits_private_figures(tmp_path):
    write_report_record(tmp_path, "figure5", RECORD | {"files": ["private/figure5.png"], "private": True})
    write_report_record(tmp_path, "table4", RECORD | {"files": ["table4.md"]})
    index = write_index(tmp_path, {"table1": "Failed: ValueError."}).read_text(encoding="utf-8")
    assert "(table4.md)" in index and "**Failed: ValueError.**" in index
    assert "figure5.png" not in index
