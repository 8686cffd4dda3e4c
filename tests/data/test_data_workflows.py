"""Datasets and the cache, through the public calls that use a model."""

import time

import pytest
from dataset_helpers import list_rows, write_images

import vgosl

pytestmark = pytest.mark.slow
MODEL = {"backbone": "test_vit", "pretrained": False}


def test_unwritable_cache_allows_embedding_and_is_named_by_training(tmp_path, monkeypatch):
    root = write_images(tmp_path / "crops", [f"{index % 30}/{index}.jpg" for index in range(120)])
    paths, later = sorted(root.rglob("*.jpg")), time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)  # so that the digests would be cached
    monkeypatch.setenv("VGOSL_CACHE", str(paths[0] / "cache"))  # below a file: unwritable for root too
    model = vgosl.create_model("baseline", **MODEL)
    gallery = vgosl.Gallery(model)
    gallery.add(root)
    assert len(gallery) == 120 and len(model.embed(paths[:2])) == 2
    with pytest.raises(OSError, match="VGOSL_CACHE"):
        vgosl.train("baseline", dataset=str(root), max_steps=1, **MODEL)


def test_audit_saved_in_dataset_keeps_labels_and_reports_later_images(tmp_path):
    labels = [" pad", "pad", "'=q", "=q", "ann", "bob", "unknown"]
    root = write_images(tmp_path / "crops", [f"{label}/{index}.jpg" for label in labels for index in range(3)])
    expected = sorted(list_rows(vgosl.load_dataset(root)))
    vgosl.audit(vgosl.create_model("baseline", **MODEL), root).save(root)
    assert sorted(list_rows(vgosl.load_dataset(root))) == expected
    write_images(root, ["eve/0.jpg"])
    with pytest.raises(ValueError, match=r"labels\.csv omits 1 .*eve/0\.jpg"):
        vgosl.load_dataset(root)
