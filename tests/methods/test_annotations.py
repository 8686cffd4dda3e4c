"""Masks and keypoints are read, resized, flipped and shifted with their images, and belong to the run key."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from annotated_methods import Annotated, make_annotated_dataset
from children import make_tiny_request
from PIL import Image
from trainers import create_tiny_trainer

import vgosl
from vgosl.data.dataset import Dataset, make_split_frame
from vgosl.experiments.jobs import Planner, list_key_differences
from vgosl.methods.annotations import COCO_KEYPOINTS, Keypoints, Masks
from vgosl.methods.baseline import Baseline
from vgosl.reporting.timings import time_runs
from vgosl.rng import KeyedRNG
from vgosl.training.checkpoint import load_checkpoint, save_checkpoint

HANDS = ["left hand", "right hand"]


class Hands(Baseline):
    annotations = (Masks({"left hand": [1], "right hand": [2]}), Keypoints(HANDS))


@pytest.fixture(scope="module")
def hands_frame(tmp_path_factory):
    "Images of several sizes, with a red square for the left hand and a green one for the right."
    directory, rng, rows = tmp_path_factory.mktemp("hands"), np.random.default_rng(0), []
    for index in range(32):
        height, width = rng.integers(50, 100) * 2, rng.integers(25, 50) * 2
        labels, points = np.zeros((height, width), np.uint8), []
        for label, (low, high) in enumerate([(0.2, 0.4), (0.6, 0.8)], 1):
            x, y = round(rng.uniform(0.25, 0.75) * width), round(rng.uniform(low, high) * height)
            labels[y - 4 : y + 4, x - 4 : x + 4] = label
            points += [x, y, label / 2]
        image = Image.fromarray(labels)
        image.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
        image.convert("RGB").save(path := directory / f"{index}.png")
        image.save(mask := directory / f"{index}_mask.png")
        rows.append((str(path), index // 4, None, str(mask), json.dumps(points)))
    return pd.DataFrame(rows, columns=["path", "identity", "camera", "mask", "keypoints"])


def compute_centroids(maps):
    "Return x and y of the center of mass of each of `maps` [B, K, H, W]."
    profiles = maps.sum(2), maps.sum(3)
    return torch.stack([(x * (torch.arange(x.shape[-1]) + 0.5)).sum(-1) / x.sum(-1) for x in profiles], -1)


@pytest.mark.parametrize("flip", [0.0, 0.5, 1.0])
def test_annotations_follow_resized_flipped_and_shifted_pixels(hands_frame, flip):
    data = Dataset("hands", hands_frame, make_split_frame(), make_split_frame())
    trainer = create_tiny_trainer(Hands, dataset=data, flip=flip)
    trainer.model.augment(batch := trainer.load_batch())
    colors = batch.pixels.permute(0, 3, 1, 2)[:, :2].double() / 255
    mirrored = (batch.draws / "flip").uniform(8) < flip
    assert flip != 0.5 or 0 < mirrored.sum() < 8
    colors[mirrored] = colors[mirrored].flip(1)  # the mirror image of a left hand is a right hand

    assert (batch.masks - colors).abs().max() < 0.2
    for maps in (colors, batch.masks):
        torch.testing.assert_close(batch.keypoints[..., :2], compute_centroids(maps), atol=0.1, rtol=0)
    assert batch.keypoints[..., 2].tolist() == [[1, 0.5] if each else [0.5, 1] for each in mirrored]


def test_keypoint_that_is_shifted_out_of_the_image_has_zero_confidence():
    points = torch.tensor([[[0.5, 0.5, 1.0]]]).repeat(200, 1, 1)
    x, y, confidence = Keypoints(["nose"]).transform(points, (32, 16), KeyedRNG(0), 0, 3)[:, 0].T
    assert torch.equal(confidence == 1, (x > 0) & (y > 0)) and 0 < confidence.sum() < 200


def test_coco_flip_order_swaps_consecutive_pairs():
    assert Keypoints().flip_order == [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]
    assert (COCO_KEYPOINTS[5], COCO_KEYPOINTS[16]) == ("left_shoulder", "right_ankle")


@pytest.mark.parametrize(
    ("names", "message"), [(["left hand"], "add right hand"), (["a", "A"], "no name twice")]
)
def test_invalid_names_are_rejected(names, message):
    with pytest.raises(ValueError, match=message):
        Keypoints(names)


LABELS = np.array([[0, 1], [2, 3]], np.uint8)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("gray.png", LABELS),
        ("16-bit.png", LABELS.astype(np.uint16)),
        ("rgb.bmp", np.dstack([LABELS] * 3)),
        ("labels.npy", LABELS.astype(np.int64)),
        ("maps.npy", np.equal.outer([9, 1, 2, 3], LABELS).astype(np.float16)),
    ],
)
def test_mask_formats_give_the_same_parts(tmp_path, name, content):
    path = tmp_path / name
    np.save(path, content) if name.endswith(".npy") else Image.fromarray(content).save(path)
    parts = Masks({"head": [1], "body": [2, 3]}).read_mask(str(path), (2, 2))
    assert parts.tolist() == [[[0, 255], [0, 0]], [[0, 0], [255, 255]]]
    assert Masks().read_mask(str(path), (2, 2)).tolist() == [[[0, 255], [255, 255]]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("lossy.jpg", LABELS, "must be a PNG"),
        ("color.png", np.dstack([LABELS, LABELS.T, LABELS]), "has colors"),
        ("logits.npy", np.full((2, 2, 2), 7.0), r"in \[0, 1\]"),
        ("pickled.npy", np.array([{}]), "allow_pickle"),
    ],
)
def test_invalid_mask_file_is_named(tmp_path, name, content, message):
    path = tmp_path / name
    np.save(path, content) if name.endswith(".npy") else Image.fromarray(content).save(path)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        Masks().read_mask(str(path), (2, 2))


def test_labels_that_no_mask_has_are_rejected(hands_frame):
    with pytest.raises(ValueError, match="Every mask is blank in hat"):
        Masks({"hat": [7]}).load(hands_frame, (8, 4))


def test_keypoint_cell_formats_give_the_same_points():
    points = np.array([[10.5, 20, 1], [30, 40, 0.5]])
    cells = [points, points.tolist(), points.ravel(), str(points), json.dumps(points.ravel().tolist())]
    absent = [None, np.nan, "[]", "10 nan 1 nan nan 0"]
    frame = pd.DataFrame({"keypoints": pd.Series([*cells, *absent], dtype=object)})
    assert Keypoints(HANDS).parse_points(frame).tolist() == [points.tolist()] * 5 + [[[0] * 3] * 2] * 4


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("10 20 30 40", r"of a\.png: they have the shape \[4\]"),
        ("pose.json", r"of a\.png: could not convert"),
        ("0.1 0.2 1 0.3 0.4 1", "Give them in pixels"),
    ],
)
def test_invalid_keypoints_are_rejected(cell, message):
    with pytest.raises(ValueError, match=message):
        Keypoints(HANDS).parse_points(pd.DataFrame({"path": ["a.png"], "keypoints": [cell]}))


@pytest.mark.parametrize("source", ["csv", "directory", "frame"])
def test_load_dataset_keeps_annotation_columns(hands_frame, source, monkeypatch):
    monkeypatch.chdir(directory := Path(hands_frame.path[0]).parent)
    relative = hands_frame.assign(**{x: [Path(path).name for path in hands_frame[x]] for x in ("path", "mask")})
    relative.to_csv(file := directory / "labels.csv", index=False)
    arrays = [np.reshape(json.loads(cell), (2, 3)) for cell in relative.keypoints]
    data = vgosl.load_dataset(
        {"csv": file, "directory": directory, "frame": relative.assign(keypoints=arrays)}[source]
    )
    expected = hands_frame[hands_frame.path.isin(data.train.path)]
    assert len(expected) > 8
    for annotation in Hands.annotations:
        assert np.array_equal(annotation.load(data.train, (16, 8)), annotation.load(expected, (16, 8)))


def test_mask_column_without_file_names_is_ignored(hands_frame):
    assert "mask" not in vgosl.load_dataset(hands_frame.assign(mask="yes")).train


def get_key_components(method, data, **columns):
    request = make_tiny_request(method=method, dataset=replace(data, train=data.train.assign(**columns)))
    return Planner().create_job(request).key_components


def test_run_key_follows_content_of_declared_annotations(tmp_path):
    data = make_annotated_dataset()
    original, copies = (
        get_key_components(Annotated, data),
        [shutil.copy(x, tmp_path) for x in data.train["mask"]],
    )
    assert get_key_components(Annotated, data, mask=copies) == original

    Image.new("L", (4, 8), 255).save(copies[3])
    for column, cells in {"mask": copies, "keypoints": [points + 1 for points in data.train.keypoints]}.items():
        changed = get_key_components(Annotated, data, **{column: cells})
        assert list_key_differences(original, changed) == [f"data ({column})"]


def test_run_key_follows_declared_parts(hands_frame):
    assert Masks({"hand": [1]}).hash_column(hands_frame) != Masks({"hand": [2]}).hash_column(hands_frame)


@pytest.mark.slow
def test_method_without_annotations_never_reads_them(hands_frame):
    frame = hands_frame.assign(mask="absent.png", keypoints="invalid")
    data = make_tiny_request()["dataset"]
    assert get_key_components("baseline", data, mask="absent.png") == get_key_components("baseline", data)
    request = make_tiny_request(dataset=frame, tests=None, holdout=0.3, max_steps=1, eval_every=0)
    assert list(vgosl.train(**request).scores.index) == ["holdout", "holdout:simulated"]


def test_missing_column_is_reported_before_training():
    with pytest.raises(ValueError, match="no `keypoints` column"):
        get_key_components(Annotated, make_tiny_request()["dataset"])


def test_missing_mask_is_reported_before_training():
    data = make_annotated_dataset()
    with pytest.raises(ValueError, match="`mask` is empty for 1 training images"):
        get_key_components(Annotated, data, mask=[None, *data.train["mask"][1:]])


def test_memory_bank_holds_latest_feature_of_each_sampled_image():
    trainer, features = create_tiny_trainer(Annotated), []
    trainer.model.backbone.register_forward_hook(
        lambda module, inputs, output: features.append(output.detach())
    )
    expected = trainer.model.training_state["bank"].clone()
    for step in trainer.steps[:3]:
        trainer.step()
        expected[step.rows] = torch.nn.functional.normalize(features[-1])
    torch.testing.assert_close(trainer.model.training_state["bank"], expected)


def test_memory_bank_and_annotations_resume_exactly(tmp_path):
    original, resumed = (create_tiny_trainer(Annotated) for _ in range(2))
    for _ in range(5):
        original.step()
    save_checkpoint(original, tmp_path, "history")
    load_checkpoint(resumed, tmp_path)
    results = [(x.step(), x.model.state_dict(), x.model.training_state) for x in (original, resumed)]
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.fixture(scope="module")
def annotated_run():
    return vgosl.train(**make_tiny_request(method=Annotated, dataset=make_annotated_dataset(), eval_every=0))


@pytest.mark.slow
def test_loss_warms_up_with_epoch(annotated_run):
    history = annotated_run.history
    assert history.weight.tolist() == [0] * 4 + [0.5] * 4 + [1] * 4
    assert (history.regression > 0).tolist() == [False] * 4 + [True] * 8


@pytest.mark.slow
def test_weights_file_omits_training_state(annotated_run):
    assert (
        annotated_run.load().state_dict().keys()
        == create_tiny_trainer(camera_weight=0.0).model.state_dict().keys()
    )


@pytest.mark.slow
def test_method_with_annotations_has_a_probe(annotated_run):
    assert annotated_run.metadata["probe"]


@pytest.mark.slow
def test_method_with_annotations_can_be_timed(annotated_run):
    assert "run: Annotated" in time_runs({"run": annotated_run}, "cpu", 1)
