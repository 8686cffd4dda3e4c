"""Reading datasets from CSV files, and writing CSV text."""

import csv
import io
import unicodedata
from itertools import product

import pandas as pd
import pytest
from dataset_helpers import (
    count_matches,
    list_rows,
    touch_files,
    write_csv,
    write_images,
    write_zip,
)

from vgosl.data.csv_reader import format_csv, read_csv
from vgosl.data.loading import load_dataset

SAVED_AS = {
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: text.replace(",", ";"),
    "excel's separator line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "blank rows": lambda text: text.replace("\n", "\n,,\n\n"),
    "title row": lambda text: "Lobby, 3 March\n\n" + text,
    "header case": lambda text: text.replace("path,identity,camera", "PATH, Identity ,Camera_ID"),
    "backslashes": lambda text: text.replace("/", "\\"),
    "quotes": lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"') + '"',
    "empty columns": lambda text: "," + text.replace("\n", ",\n,") + ",",
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_read_csv_accepts_spreadsheet_variants(tmp_path, save):
    identities = ["007", "7", "NA", "None", "1e3", "Zoë"]
    records = [
        (f"img/{n}_{camera}.jpg", identity, camera)
        for n, identity in enumerate(identities)
        for camera in ("01", "NA")
    ]
    touch_files(tmp_path, [record[0] for record in records])
    file = write_csv(tmp_path / "labels.csv", "path,identity,camera", records)
    clean = list_rows(load_dataset(file))
    assert sorted(row[2:] for row in clean) == sorted(record[1:] for record in records)
    file.write_bytes(save(file.read_text(encoding="utf-8")).encode())
    assert list_rows(load_dataset(file)) == clean


def test_load_dataset_reads_csv_in_zip(tmp_path):
    records = [("a.jpg", "ann", "Query"), ("b.jpg", "ann", "gallery"), ("c.jpg", "bob", "train")]
    directory = touch_files(tmp_path / "lobby", [record[0] for record in records])
    write_csv(directory / "labels.csv", "path,identity,split", records)
    data = load_dataset(write_zip(directory, tmp_path / "lobby.zip"))
    assert data.name == "lobby.zip"
    assert list_rows(data) == [
        (split.lower(), name, identity, None) for name, identity, split in (records[-1], *records[:2])
    ]


LABELS = [" pad", "pad", "pad ", "'=q", "=q", "'tis", "a\rb", "a\r\nb", '"a",b;', "\u00a0a", "007", "NA"]
LABELS += ["".join(characters) for count in (1, 2, 3) for characters in product("' =a\t", repeat=count)]


def test_format_csv_round_trips_every_label(tmp_path):
    paths = [f"{index}.jpg" for index in range(len(LABELS))]
    for path in paths:
        (tmp_path / path).touch()
    splits = ["query"] + ["gallery"] * (len(LABELS) - 1)
    text = format_csv(pd.DataFrame({"path": paths, "identity": LABELS, "split": splits}))
    (tmp_path / "labels.csv").write_bytes(text.encode())
    data = load_dataset(tmp_path / "labels.csv")
    assert [*data.query.identity, *data.gallery.identity] == LABELS


def test_format_csv_escapes_formulas_and_keeps_numbers():
    frame = pd.DataFrame(
        {"=name": ["=1+1", "@a"], "mixed": pd.Series([-1, None], dtype=object), "score": [-0.123456789, 1.0]}
    )
    frame["kind"] = pd.Categorical(["+x", " -y"])
    assert list(csv.reader(io.StringIO(format_csv(frame)))) == [
        ["'=name", "mixed", "score", "kind"],
        ["'=1+1", "-1", "-0.123456789", "'+x"],
        ["'@a", "", "1.0", "' -y"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,1", "no header with the columns path and identity"),
        ("path,identity", "lists no images"),
        ("path,identity\na.jpg,1\n\nb.jpg,", "identity is empty on line 4"),
        ("path,identity\na.jpg,Smith, Ann", "line 2 has more cells"),
        ("path,identity\nz.jpg,1", r"z\.jpg \(line 2\)"),
        ("path,identity\na.jpg,1\na.jpg,2", "lines 2, 3 list the same"),
        ("path,identity,split\na.jpg,1,galery", "Did you mean 'gallery'"),
        ("path,person,pid\na.jpg,ann,1", "could each be identity"),
        ('path,identity\na.jpg,"Ann\nb.jpg,Bob', "after line 1 is never closed"),
        ("path,identity_in_video\na.jpg,1", "needs a video column"),
        ("path,identity\na.jpg,Zoë", "CSV UTF-8"),
        ("path,label,split,is_query,is_gallery\na.jpg,1,validation,False,", "neither is_query .* line 2"),
        ("path,label,split,is_query,is_gallery,x_1\na.jpg,1,train,,,3", "bounding boxes"),
    ],
)
def test_read_csv_names_cause_of_invalid_file(tmp_path, text, message):
    touch_files(tmp_path, ["a.jpg", "b.jpg"])
    (tmp_path / "labels.csv").write_bytes(text.encode("cp1252"))
    with pytest.raises(ValueError, match=message):
        read_csv(tmp_path / "labels.csv")


def test_load_dataset_reads_open_metric_learning_table(tmp_path):
    records = [(1, "a.png", "train", "", "", 0)]
    records += [(2, f"{name}.png", "validation", name != "d", True, name == "d") for name in "bcd"]
    write_images(tmp_path, [record[1] for record in records])
    write_csv(tmp_path / "df.csv", "label,path,split,is_query,is_gallery,sequence", records)
    data = load_dataset(tmp_path)
    assert [row[1][0] for row in list_rows(data)] == ["a", "b", "c", "b", "c", "d"] and len(data.query) == 2
    assert count_matches(data).tolist() == [1, 1]  # not itself, nor its own sequence


def test_load_dataset_rejects_directory_whose_csv_omits_images(tmp_path):
    records = [(f"{identity}/{index}.jpg", identity) for identity in "abcd" for index in (1, 2)]
    root = touch_files(tmp_path / "crops", [record[0] for record in records])
    file = write_csv(root / "labels.csv", "path,identity", [(root / name, label) for name, label in records])
    touch_files(root, ["suspects.png", "unknown/1.jpg", "-1_c1_1.jpg"])
    (tmp_path / "link").symlink_to(root)
    assert len(list_rows(load_dataset(root))) == len(list_rows(load_dataset(tmp_path / "link"))) == 8
    touch_files(root, ["a/3.jpg", "e/1.jpg"])
    with pytest.raises(ValueError, match=r"labels\.csv omits 2 of the images .*: a/3\.jpg, e/1\.jpg\."):
        load_dataset(root)
    assert len(list_rows(load_dataset(file))) == 8


@pytest.mark.parametrize(("disk_form", "csv_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_read_csv_finds_file_in_other_unicode_form(tmp_path, disk_form, csv_form):
    (image := tmp_path / unicodedata.normalize(disk_form, "Zoë.jpg")).touch()
    file = write_csv(
        tmp_path / "labels.csv", "path,identity", [(unicodedata.normalize(csv_form, "Zoë.jpg"), 1)]
    )
    assert image.samefile(read_csv(file).table.path[0])
