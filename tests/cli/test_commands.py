"""Each command gives the result of its Python call, on stdout, and a mistake is one line on stderr."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import create_autospec

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import vgosl
from vgosl.__main__ import main
from vgosl.cli.commands import cli
from vgosl.inference.model_io import hash_model

CSV = """\
path,identity,camera,frame,time,id
images/0.png,Ann,door,1,2027-01-09T08:00,a
images/1.png,Ann,yard,9,2027-01-09T09:00,b
images/2.png,007,07,10,2027-01-09T10:00,c
images/3.png,unknown,yard,200,,d
"""


@pytest.fixture(scope="module")
def model():
    settings = {"backbone": "test_vit", "pretrained": False, "depth": 2, "image_size": (64, 32)}
    return vgosl.create_model("baseline", **settings).eval()


@pytest.fixture(autouse=True)
def working_directory(model, tmp_path, monkeypatch):
    "The working directory has `model.safetensors`, four files in `images`, and `crops.csv`."
    monkeypatch.chdir(tmp_path)
    vgosl.save_model(model, "model.safetensors")
    Path("images").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (4, 8, 4, 3), np.uint8)):
        Image.fromarray(pixels).save(f"images/{index}.png")
    Path("crops.csv").write_text(CSV)


@pytest.fixture
def run_command(capsys):
    "Return a function that runs a command line with `--json`, and parses all of its stdout."

    def run(line):
        exit_status, output = main([*shlex.split(line), "--json"]), capsys.readouterr()
        assert exit_status == 0, output.err
        return pd.DataFrame(json.loads(output.out))

    return run


@pytest.fixture
def labeled_csv():
    "A CSV with 32 training images, 7 queries and 31 gallery images."
    demo = vgosl.load_dataset("demo")
    splits = {"train": demo.train[:64:2], "query": demo.query[:7], "gallery": demo.gallery[:31]}
    frames = [frame[["path", "identity", "camera"]].assign(split=split) for split, frame in splits.items()]
    pd.concat(frames).to_csv("labeled.csv", index=False)


@pytest.mark.slow
@pytest.mark.usefixtures("labeled_csv", "tiny_profiles")
def test_train_writes_run_that_python_reuses(run_command):
    line = (
        "train vgosl dataset=labeled.csv batch_identities=2 image_size=64,32 depth=2 parts=2 -o new.safetensors"
    )
    (row,) = run_command(line).itertuples()
    run = vgosl.train("vgosl", dataset="labeled.csv", batch_identities=2, image_size=(64, 32), depth=2, parts=2)
    assert (row.run, row.test, row.mAP) == (str(run.path), "labeled.csv", run.scores.mAP.item())
    assert hash_model(vgosl.load_model("new.safetensors")) == hash_model(run.load())
    assert run_command(f"{line} tests=").run.tolist() == [str(run.path)]


@pytest.mark.usefixtures("labeled_csv")
@pytest.mark.parametrize("rerank", [False, True])
def test_score_equals_python_score(run_command, model, rerank):
    (row,) = run_command("score model.safetensors labeled.csv" + " --rerank" * rerank).itertuples()
    expected = vgosl.score(model, "labeled.csv", rerank)
    assert (row.mAP, row.rank5, row.skipped) == (expected.mAP, expected.rank(5), expected.skipped)


def test_embed_keeps_labels_and_typed_metadata(run_command, model):
    assert run_command("embed model.safetensors site.gallery crops.csv").added.tolist() == [4]
    table = vgosl.Gallery.open(model, "site.gallery").table
    assert table.label.tolist() == ["Ann", "Ann", "007", None]
    assert table.camera.tolist() == ["door", "yard", "07", "yard"]
    assert table.frame.tolist() == [1, 9, 10, 200]
    assert table.time.dropna().dt.hour.tolist() == [8, 9, 10]
    assert table.csv_id.tolist() == list("abcd")


def test_embed_again_updates_labels_and_keeps_ids(run_command, model):
    run_command("embed model.safetensors site.gallery crops.csv")
    before = vgosl.Gallery.open(model, "site.gallery").table
    Path("crops.csv").write_text(CSV.replace("Ann", "Bob"))
    assert run_command("embed model.safetensors site.gallery .").added.tolist() == [0]
    after = vgosl.Gallery.open(model, "site.gallery").table
    assert after.id.tolist() == before.id.tolist() and after.label[0] == "Bob"


def test_embed_reads_csv_without_identities(run_command, model):
    Path("paths.csv").write_text("File;Zone\nimages\\0.png;north\n")
    run_command("embed model.safetensors site.gallery paths.csv")
    assert vgosl.Gallery.open(model, "site.gallery").table.Zone.tolist() == ["north"]


def test_embed_follows_directory(run_command):
    run_command("embed model.safetensors site.gallery images")
    Path("images/0.png").unlink()
    Image.new("RGB", (4, 8)).save("images/new.png")
    Image.new("RGB", (4, 8), "red").save("images/red.png")
    (row,) = run_command("embed model.safetensors site.gallery images").itertuples()
    assert (row.added, row.removed, row.gallery_rows) == (2, 1, 5)


def test_embed_rejects_second_directory_and_keeps_rows(run_command, model, capsys):
    run_command("embed model.safetensors site.gallery images")
    Path("other").mkdir()
    shutil.copy("images/0.png", "other")
    assert main(["embed", "model.safetensors", "site.gallery", "other"]) == 1
    assert "contains both" in capsys.readouterr().err
    assert len(vgosl.Gallery.open(model, "site.gallery")) == 4
    Path("crops.csv").unlink()
    assert run_command("embed model.safetensors site.gallery .").gallery_rows.tolist() == [5]


@pytest.mark.parametrize("source", ["images", "crops.csv"])
def test_embed_skips_and_counts_unreadable_image(run_command, source):
    Path("images/1.png").write_bytes(b"truncated")
    (row,) = run_command(f"embed model.safetensors site.gallery {source}").itertuples()
    assert (row.gallery_rows, row.unreadable) == (3, 1)


def test_embed_writes_plain_arrays(run_command, model):
    run_command("embed model.safetensors vectors.npz crops.csv")
    with np.load("vectors.npz") as arrays:
        assert arrays["labels"].tolist() == ["Ann", "Ann", "007", ""]
        np.testing.assert_allclose(arrays["vectors"], model.embed(arrays["paths"].tolist()), atol=1e-6)


@pytest.fixture
def gallery_file(run_command):
    run_command("embed model.safetensors site.gallery crops.csv")


@pytest.mark.usefixtures("gallery_file")
def test_search_filters_before_selecting_nearest(run_command, model):
    results = run_command("search model.safetensors site.gallery images/0.png -k 2 --where camera=yard")
    vectors = np.asarray(model.embed([f"images/{index}.png" for index in (0, 1, 3)]))
    assert results.camera.tolist() == ["yard", "yard"]
    assert results.distance.tolist() == pytest.approx(
        sorted(np.linalg.norm(vectors[1:] - vectors[0], axis=1)), abs=1e-4
    )


@pytest.mark.usefixtures("gallery_file")
def test_search_takes_directory_of_queries_and_threshold(run_command):
    results = run_command("search model.safetensors site.gallery images -k 2 --threshold 1e-3")
    assert results.match.tolist() == (results.query_path == results.path).tolist() == [True, False] * 4


@pytest.mark.usefixtures("gallery_file")
def test_search_pools_queries(run_command, model):
    results = run_command("search model.safetensors site.gallery images/0.png images/1.png --pool")
    query = model.embed(["images/0.png", "images/1.png"], pool=True)
    assert (
        results.distance.tolist() == vgosl.Gallery.open(model, "site.gallery").search(query).distance.tolist()
    )


@pytest.mark.usefixtures("gallery_file")
def test_search_without_matching_rows_prints_empty_result(run_command, capsys):
    line = "search model.safetensors site.gallery images/0.png --where frame>500"
    assert run_command(line).empty
    assert main(line.split()) == 0
    assert len(capsys.readouterr().out.splitlines()) == 1


@pytest.mark.usefixtures("gallery_file")
def test_search_prints_one_table_line_per_result(capsys):
    assert main(["search", "model.safetensors", "site.gallery", "images/0.png", "-k", "1"]) == 0
    header, row = map(str.split, capsys.readouterr().out.splitlines())
    assert header[:5] == ["query_path", "path", "label", "distance", "camera"]
    assert row[:5] == [str(Path("images/0.png"))] * 2 + ["Ann", "0.0000", "door"]


@pytest.mark.slow
def test_export_writes_onnx_file_that_searches_same_gallery(run_command):
    run_command("export model.safetensors model.onnx")
    run_command("embed model.safetensors site.gallery crops.csv")
    assert run_command("search model.onnx site.gallery images/2.png -k 1").label.tolist() == ["007"]


def test_export_passes_onnx_options(run_command, monkeypatch):
    export_onnx = create_autospec(vgosl.export_onnx)
    monkeypatch.setattr("vgosl.inference.onnx_export.export_onnx", export_onnx)
    run_command("export model.safetensors model.onnx --int8 --target boxmot")
    assert export_onnx.call_args.kwargs == {"int8": True, "target": "boxmot"}


@pytest.mark.usefixtures("labeled_csv")
def test_export_writes_directory_with_card(run_command, model):
    run_command("export model.safetensors shared/ --test labeled.csv --license mit --terms 'Staff only.'")
    card = Path("shared/README.md").read_text(encoding="utf-8")
    assert all(text in card for text in ("license: mit", "Staff only.", "| labeled.csv | 7 | 31 |"))
    assert hash_model(vgosl.load_model("shared")) == hash_model(model)


def test_crops_counts_each_video(run_command):
    Path("tracks.txt").write_text("1,1,1,1,2,6\n1,2,3,1,2,6\n3,1,1,1,2,6\n")
    run_command("crops images tracks.txt output --camera door --frame-rate 2 --start-time 10")
    counts = run_command("crops images tracks.txt output --camera yard --frame-rate 2 --start-time 1970-01-02")
    assert counts[["camera", "tracklets", "crops"]].values.tolist() == [["door", 2, 3], ["yard", 2, 3]]
    assert pd.read_csv(counts.csv[0]).time.tolist() == [10, 10, 11, 86_400, 86_400, 86_401]


@pytest.mark.parametrize(("threshold", "identity_count"), [(1e-6, 3), (1.99, 2)])
def test_cluster_prints_and_writes_identities(run_command, threshold, identity_count):
    rows = ["path,camera,tracklet,time", "images/0.png,door,a,1", "images/1.png,door,a,3"]
    Path("tracks.csv").write_text("\n".join([*rows, "images/2.png,door,b,2", "images/3.png,yard,c,2"]))
    tracklets = run_command(f"cluster model.safetensors tracks.csv -o identities.csv --threshold {threshold}")
    assert tracklets.crops.tolist() == [2, 1, 1] and tracklets.identity.nunique() == identity_count
    assert (
        pd.read_csv("identities.csv").identity.tolist() == tracklets.identity.repeat(tracklets.crops).tolist()
    )


@pytest.mark.parametrize(
    ("line", "exit_status", "message"),
    [
        ("serach", 2, "search"),
        ("score model.safetensors", 2, "DATASET"),
        ("score missing.safetensors demo", 1, "no weights at"),
        ("score model.safetensors markt1501", 1, "Did you mean 'market1501'"),
        ("score model.safetensors demo --device gpu", 1, "gpu"),
        ("train epoch=3", 1, "Did you mean 'epochs'"),
        ("train epochs=three", 1, "epochs='three'"),
        ("train --epochs 3", 2, "NAME=VALUE"),
        ("train -o model.onnx", 2, ".safetensors"),
        ("embed model.safetensors images crops.csv", 2, "is a directory"),
        ("embed model.safetensors crops.csv images", 1, "crops.csv"),
        ("embed model.safetensors site.gallery model.safetensors", 1, "model.safetensors"),
        ("search model.safetensors missing.gallery images", 2, "does not exist"),
        ("search model.safetensors crops.csv images --where camera", 2, "not one comparison"),
        ("export model.safetensors crops.csv", 1, "not replaced"),
        ("export model.safetensors copy.safetensors --int8", 2, ".onnx"),
        ("crops images crops.csv output", 1, "crops.csv"),
    ],
)
def test_mistake_is_one_line_and_changes_no_file(capsys, line, exit_status, message):
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    assert main(line.split()) == exit_status
    output = capsys.readouterr()
    assert not output.out and output.err.count("\n") == 1 and message in output.err
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


def test_traceback_variable_reraises(monkeypatch):
    monkeypatch.setenv("VGOSL_TRACEBACK", "1")
    with pytest.raises(FileNotFoundError):
        main(["score", "missing.safetensors", "demo"])


def test_interrupt_exits_with_130(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("vgosl.inference.model_io.load_model", interrupt)
    assert main(["score", "model.safetensors", "demo"]) == 130


@pytest.mark.parametrize("name", cli.commands)
def test_help_lists_json_option(capsys, name):
    assert main([name, "--help"]) == 0
    assert "--json" in capsys.readouterr().out


@pytest.mark.slow
def test_module_help_imports_no_large_dependency():
    command = [sys.executable, "-X", "importtime", "-m", "vgosl", "search", "--help"]
    root = Path(vgosl.__file__).parents[1]
    process = subprocess.run(
        command, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.stdout.startswith("Usage: vgosl search") and "click" in imported
    assert not imported & {"torch", "pandas", "numpy", "pydantic"}
