from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import normalize

import vgosl
from vgosl.analysis.audit import rank_suspect_images
from vgosl.retrieval.distances import Embeddings, Euclidean

LABELS = ["pad", " pad", "pad ", "=q", "'=q", "''=q", "007", "7", "a,b", 'a"b', "é", "-x"]


@pytest.fixture(scope="module")
def result():
    data = vgosl.load_dataset("demo")
    train = data.train[: 2 * len(LABELS)].assign(identity=np.repeat(LABELS, 2))
    model = vgosl.create_model("baseline", profile="demo", backbone="test_vit", pretrained=False)
    return vgosl.audit(model, replace(data, train=train))


@pytest.mark.slow
def test_save_round_trips_every_label(result, tmp_path):
    loaded = vgosl.load_dataset(result.save(tmp_path)).train
    assert loaded.set_index("path").identity.to_dict() == result.data.train.set_index("path").identity.to_dict()


def test_save_does_not_overwrite_labels(result, tmp_path):
    (tmp_path / "labels.csv").write_text("edited")
    with pytest.raises(FileExistsError, match="may contain edits"):
        result.save(tmp_path)
    assert (tmp_path / "labels.csv").read_text() == "edited"


def test_rank_suspect_images_computes_one_blocked_product():
    identities, images, width = 3000, 6000, 16
    vectors = normalize(torch.randn(images, width, generator=torch.Generator().manual_seed(0)))
    shapes = []

    class Recording(Euclidean):
        def distances(self, query, gallery):
            shapes.append((len(query), len(gallery)))
            return super().distances(query, gallery)

    labels = np.arange(images) % identities
    suspects = rank_suspect_images(Embeddings(vectors, Recording()), pd.Series(labels))
    sizes = np.prod(shapes, axis=1)
    assert sizes.sum() < 1.05 * images * identities and sizes.max() < images * identities / 4
    similarities = vectors @ normalize(vectors[:identities] + vectors[identities:]).T
    expected = similarities.scatter(1, torch.tensor(labels)[:, None], -1).argmax(1).numpy()
    assert (suspects.suggested == expected).mean() > 0.999
