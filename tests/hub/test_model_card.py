"""`save_model` writes a directory that can be published, and replaces nobody's text."""

import os
from dataclasses import replace

import mistune
import pytest
import torch
from bs4 import BeautifulSoup
from huggingface_hub import ModelCard

import vgosl
from vgosl.data.cache import hash_split
from vgosl.inference.model_io import hash_model

TEXT = "<script>a</script> | *b* [c](d) {e} `f` ![g](h)"


def create_trained_model(**overrides):
    model = vgosl.create_model(
        "baseline", 5, backbone="test_vit", pretrained=False, depth=2, image_size=(64, 32), **overrides
    )
    model.trained_on = ("0" * 16,)
    return model.eval()


@pytest.fixture(scope="module")
def model():
    return create_trained_model(dataset="market1501")


@pytest.fixture(scope="module")
def data():
    demo = vgosl.load_dataset("demo")
    return replace(demo, train=demo.train[:8], query=demo.query[:7], gallery=demo.gallery[:31], official=False)


def parse_card(directory):
    return BeautifulSoup(mistune.html(ModelCard.load(directory / "README.md").text), "html.parser")


def read_table_rows(card):
    return [[cell.text for cell in row.select("td")] for row in card.select("tbody tr")]


@pytest.mark.parametrize("name", ["new", "new-1.0/", "."])
def test_directory_has_weights_and_card(model, tmp_path, name):
    vgosl.save_model(model, f"{tmp_path}/{name}")
    assert {path.name for path in (tmp_path / name).iterdir()} == {"README.md", "weights.safetensors"}
    assert hash_model(vgosl.load_model(tmp_path / name)) == hash_model(model)


def test_hub_parses_metadata(model, tmp_path):
    vgosl.save_model(model, tmp_path, license="cc-by-nc-4.0")
    metadata = ModelCard.load(tmp_path / "README.md").data
    assert (metadata.library_name, metadata.license) == ("vgosl", "cc-by-nc-4.0")


def test_card_states_benchmark_terms_and_input(model, tmp_path):
    vgosl.save_model(model, tmp_path)
    card = parse_card(tmp_path)
    assert "Market-1501" in card.text and "may not be redistributed or used commercially" in card.text
    assert "64 high by 32 wide" in card.text and "Not scored" in card.text
    assert {"Intended use", "Limits"} <= {heading.text for heading in card.select("h2")}


def test_card_of_untrained_model_names_no_dataset(tmp_path):
    vgosl.save_model(vgosl.create_model(backbone="test_vit", pretrained=False, dataset="market1501"), tmp_path)
    assert "Market" not in (text := parse_card(tmp_path).text) and "not recorded" in text


def test_card_says_that_module_backbone_is_needed(tmp_path):
    vgosl.save_model(
        vgosl.create_model("baseline", backbone=torch.nn.Conv2d(3, 8, 8, 8), normalisation="half"), tmp_path
    )
    assert "as backbone=" in parse_card(tmp_path).text


def test_card_scores_are_those_of_the_model(data, tmp_path):
    model = create_trained_model(cameras=6, camera_weight=3.0)
    model.trained_on = (hash_split(data.train),)
    vgosl.save_model(model, tmp_path, tests=data)
    scores = vgosl.score(model, data)
    assert [row[:4] for row in read_table_rows(parse_card(tmp_path))] == [
        ["demo, with camera labels", "7", "31", f"{100 * scores.mAP:.1f}"],
        ["demo", "7", "31", f"{100 * scores.without_cameras.mAP:.1f}"],
    ]


def test_card_keeps_caveats_of_test_set(model, data, tmp_path):
    vgosl.save_model(model, tmp_path, tests=[replace(data, gallery=data.gallery[:12])])
    assert "Queries skipped because they have no match" in parse_card(tmp_path).text


def test_card_states_calibrated_threshold(data, tmp_path):
    model = create_trained_model()
    data = replace(
        data, query=vgosl.load_dataset("demo").query[:24], gallery=vgosl.load_dataset("demo").gallery[:72]
    )
    calibration = vgosl.calibrate(model, data, false_match_rate=0.5, false_alarm_rate=0.75)
    vgosl.save_model(model, tmp_path)
    assert f"distance of {calibration.threshold:.4g}" in parse_card(tmp_path).text


def test_user_text_stays_text(data, tmp_path):
    name = TEXT.replace("/", "")
    model = create_trained_model(dataset=name)
    vgosl.save_model(model, tmp_path, tests=replace(data, name=TEXT), terms=f"{TEXT}\n\n# Heading")
    card = parse_card(tmp_path)
    assert not card.select("script, a, em, img") and len(card.select("h1")) == 1
    assert f"“{name}”" in card.text and f"Terms: {TEXT} # Heading" in card.text
    assert read_table_rows(card)[0][0] == TEXT


def test_directory_contains_no_local_path(data, tmp_path):
    model = create_trained_model(dataset=[str(tmp_path / "private" / "crops"), "market1501"])
    model.config = replace(model.config, init=str(tmp_path / "private" / "general.safetensors"))
    vgosl.save_model(model, tmp_path / "shared", tests=data)
    content = b"".join(path.read_bytes() for path in (tmp_path / "shared").iterdir())
    assert b"private" not in content and os.path.dirname(data.query.path[0]).encode() not in content  # noqa: PTH120
    assert all(
        x in parse_card(tmp_path / "shared").text for x in ("crops", "Market-1501", "general.safetensors")
    )


def test_unedited_card_is_replaced(model, tmp_path):
    vgosl.save_model(model, tmp_path, terms="First.")
    (file := tmp_path / "README.md").write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))  # as git may
    vgosl.save_model(model, tmp_path, terms="Second.")
    assert "Second." in parse_card(tmp_path).text


@pytest.mark.parametrize("edit", ["My project", "{} Appended.", "Prepended. {}"])
def test_edited_readme_stops_the_save(model, tmp_path, edit):
    vgosl.save_model(model, tmp_path)
    (file := tmp_path / "README.md").write_bytes(edit.format(file.read_bytes().decode()).encode())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="nothing was written"):
        vgosl.save_model(create_trained_model(stride=16), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_run_directory_is_rejected(model, tmp_path):
    (tmp_path / "run.json").touch()
    with pytest.raises(FileExistsError, match="is a run"):
        vgosl.save_model(model, tmp_path)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("model.safetensors", {"terms": "Staff only."}, "must be a directory"),
        ("shared", {"license": "mit\ntags: x"}, "not an identifier"),
        ("shared", {"tests": "markt1501"}, "Unknown dataset"),
    ],
)
def test_invalid_argument_writes_nothing(model, tmp_path, name, arguments, message):
    with pytest.raises(ValueError, match=message):
        vgosl.save_model(model, tmp_path / name, **arguments)
    assert not list(tmp_path.iterdir())
