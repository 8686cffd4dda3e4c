"""`settings.ini` and its environment variables are read correctly, or rejected with the cause."""

import os
from pathlib import Path

import pytest

from vgosl.settings import load_settings


@pytest.fixture(autouse=True)
def empty_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("VGOSL_")]:
        monkeypatch.delenv(name)
    Path("settings.ini").write_text("[vgosl]")


def load_from_text(text):
    Path("settings.ini").write_text(text, encoding="utf-8")
    return load_settings()


@pytest.mark.parametrize(
    "text",
    [
        "[ VGOSL ]\nruns = Zoë runs",
        "[vgosl]\nruns = “Zoë runs”",
        "[vgosl]\nruns = 'Zoë runs'  # a comment",
        "[vgosl]\nruns =\n    Zoë runs",
        "[vgosl]\n  runs: Zoë runs\n  gpus = 2",
    ],
)
def test_load_settings_accepts_common_spellings(text):
    assert load_from_text(text).runs == Path.cwd() / "Zoë runs"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("runs = a\n  reports = b", "indent all keys equally"),
        ("runs = my\N{NO-BREAK SPACE}runs", "no-break"),
        ('runs = "sweep #2"', "starts a comment"),
        ("hours = 1,5", r"hours='1,5' in .*settings\.ini"),
        ("launcher = slrum", "Did you mean 'slurm'"),
    ],
)
def test_load_settings_rejects_ambiguous_or_invalid_value(lines, message):
    with pytest.raises(ValueError, match=message):
        load_from_text(f"[vgosl]\n{lines}")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("launcher", ["slrum"]),
        ("hours", ["24:00", "nan", "inf", "0"]),
        ("gpus", ["1.5", "-1"]),
        ("parallel", ["all"]),
        ("sbatch", ["-A lab", "--mem 32G", "--time=5", "--comment='open"]),
    ],
)
def test_load_settings_names_invalid_environment_variable(monkeypatch, name, values):
    for value in values:
        monkeypatch.setenv(f"VGOSL_{name.upper()}", value)
        with pytest.raises(ValueError, match=f"{name}=.* in VGOSL_{name.upper()}"):
            load_settings()


def test_load_settings_splits_sbatch_at_no_break_space(monkeypatch):
    monkeypatch.setenv("VGOSL_SBATCH", "--account=lab\N{NO-BREAK SPACE}--mem=8G")
    assert load_settings().sbatch == {"account": "lab", "mem": "8G"}


def test_load_settings_skips_file_of_another_program(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    settings = load_from_text("[other]\nruns = elsewhere")
    assert (settings.runs, settings.data_root) == (tmp_path / "runs", Path.home() / "data")
