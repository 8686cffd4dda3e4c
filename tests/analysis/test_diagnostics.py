from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import vgosl
from vgosl.analysis.diagnostics import (
    compute_labeled_visibility_correlation,
    iter_training_batches,
    measure_donor_residue,
)
from vgosl.data.images import decode_images
from vgosl.methods.baseline import Baseline
from vgosl.methods.spt import SPTSelector
from vgosl.training.trainer import Trainer

TINY = {"profile": "demo", "backbone": "test_vit", "pretrained": False}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stripe_run(tmp_path_factory):
    "An SPT run on images whose person is a stripe of the identity's color in the left half, on black."
    directory, rows = tmp_path_factory.mktemp("stripes"), []
    colors = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)]
    mask = np.zeros((128, 64, 3), np.uint8)
    mask[:, :32] = 1
    Image.fromarray(255 * mask).save(directory / "mask.png")
    for identity, color in enumerate(colors):
        for index in range(4):
            pixels = mask * np.uint8(color)
            pixels[0, -1] = index  # distinct file contents
            Image.fromarray(pixels).save(path := directory / f"{identity}_{index}.png")
            rows.append({"path": str(path), "identity": identity, "mask": str(directory / "mask.png")})
    data = replace(vgosl.load_dataset("demo"), name="stripes", train=pd.DataFrame(rows).assign(camera=1))
    options = {"donor": "random", "transfer_probability": 1, "pad": 0, "flip": 0, "erase": 0}
    return vgosl.train("spt", dataset=data, tests=[], batch_identities=4, max_steps=1, **options, **TINY)


def select_patches(monkeypatch, rows, columns):
    mask = torch.zeros(8, 4)
    mask[rows, columns] = 1
    monkeypatch.setattr(SPTSelector, "compute_saliency", lambda _, images: mask.expand(len(images), -1, -1))


@pytest.mark.parametrize(("kept_rows", "remaining"), [(8, 0), (6, 0.25), (2, 0.75)])
def test_donor_residue_matches_the_mask_geometry(stripe_run, monkeypatch, kept_rows, remaining):
    select_patches(monkeypatch, slice(kept_rows), slice(2))
    monkeypatch.setattr(Baseline, "features", lambda _, images, cameras: images[..., :32].mean((2, 3)))
    residue = measure_donor_residue(stripe_run, stripe_run, batch_count=2)
    assert residue == pytest.approx(
        {
            "Mixed": 1,
            "Target patches": kept_rows / 16,
            "Donor remaining": remaining,
            "Target shown": 1 - remaining,
            "Donor fraction": remaining,
            "Nearer to donor (proxy)": float(remaining > 0.5),
            "Nearer to donor, unmixed": 0,
        }
    )


def test_donor_residue_flips_the_masks_with_the_images(stripe_run, monkeypatch):
    select_patches(monkeypatch, slice(None), slice(2))
    model = stripe_run.load()
    model.config = replace(model.config, flip=1)
    load = type(stripe_run).load
    monkeypatch.setattr(type(stripe_run), "load", lambda run: model if run is stripe_run else load(run))
    residue = measure_donor_residue(stripe_run, batch_count=1)
    assert (residue["Donor remaining"], residue["Target shown"]) == (1, 0)


def test_donor_residue_omits_measures_without_mixed_images(stripe_run, monkeypatch):
    select_patches(monkeypatch, slice(0), slice(0))
    assert measure_donor_residue(stripe_run, batch_count=1) == {"Mixed": 0}


def test_donor_residue_rejects_a_run_without_spt(stripe_run):
    with pytest.raises(ValueError, match="Pass an SPT run"):
        measure_donor_residue(stripe_run.prerequisites["selector"])


@pytest.mark.parametrize("sampler", ["identity", "spread"])
def test_training_batches_equal_the_trainer_batches(sampler):
    frame = vgosl.load_dataset("demo").train
    model = vgosl.create_model("baseline", identities=80, sampler=sampler, **TINY)
    model.cameras = ("1", "2", "3")
    trainer = Trainer(model, frame, decode_images(frame.path, (128, 64), "bicubic"))
    for trainer.global_step, (_, actual) in enumerate(iter_training_batches(model, frame, 2)):
        expected = trainer.load_batch()
        assert all(
            torch.equal(getattr(actual, x), getattr(expected, x)) for x in ("pixels", "labels", "cameras")
        )
        assert actual.draws == expected.draws


@pytest.mark.parametrize("method", ["vgosl", "vgosl-fast"])
def test_labeled_visibility_correlation_matches_pandas(method):
    crops = vgosl.load_dataset("demo:occluded").query[:70].assign(visibility=np.linspace(0, 1, 70))
    model = vgosl.create_model(method, precision="float32", **TINY).eval()
    inputs = model.preprocess_pixels(
        torch.from_numpy(decode_images(crops.path, model.config.image_size, "bilinear"))
    )
    expected = crops.visibility.corr(pd.Series(model.visibility(inputs).mean(1).tolist()))
    assert compute_labeled_visibility_correlation(model, crops) == pytest.approx(expected, abs=0.01)
