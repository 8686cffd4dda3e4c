from dataclasses import replace

import numpy as np
import pytest

import vgosl
from vgosl.analysis.retriever import Occluder, Retriever
from vgosl.methods.baseline import Baseline


@pytest.fixture(scope="module")
def retriever():
    model = vgosl.create_model("baseline", profile="demo", backbone="test_vit", pretrained=False)
    return Retriever(vgosl.load_dataset("demo"), model)


def test_ranking_follows_the_protocol(retriever):
    query, ranking = retriever.test.query.iloc[0], retriever.run_query(0).ranking
    assert not ((ranking.identity == query.identity) & (ranking.camera == query.camera)).any()
    assert (ranking.match == (ranking.identity == query.identity)).all()


def test_worst_query_has_the_lowest_ap(retriever):
    assert retriever.get_worst_queries(1).ap.item() == retriever.scores.ap.min()


def test_cache_is_invalidated_by_a_code_change(retriever, monkeypatch):
    features = Baseline.features
    monkeypatch.setattr(Baseline, "features", lambda *arguments: -features(*arguments))
    np.testing.assert_allclose(retriever.embed_split(retriever.test.gallery), -retriever.gallery, atol=1e-6)


def test_cached_embeddings_are_reused(retriever):
    batch_sizes = []
    with retriever.model.register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output))):
        assert np.array_equal(retriever.embed_split(retriever.test.gallery), retriever.gallery)
    assert sum(batch_sizes) == 4


def test_query_without_a_match_is_not_scored(retriever):
    query = retriever.test.query
    data = replace(retriever.test, query=query.assign(identity=[-5, *query.identity[1:]]))
    retriever = Retriever(data, retriever.model)
    result = retriever.run_query(0)
    assert np.isnan([result.ap, result.first]).all() and 0 not in retriever.get_worst_queries(999).index


def test_run_query_rejects_a_row_out_of_range(retriever):
    with pytest.raises(ValueError, match="queries 0 to"):
        retriever.run_query(-1)


def test_occluder_rejects_a_size_in_pixels():
    with pytest.raises(ValueError, match="0 to 1"):
        Occluder(width=50)
