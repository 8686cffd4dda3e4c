"""Label containers and invalid labels in `MatchProtocol`."""

import numpy as np
import pandas as pd
import pytest
import torch

from vgosl.retrieval.protocol import MatchProtocol


@pytest.mark.parametrize(
    "convert",
    [
        np.array,
        torch.tensor,
        iter,
        pd.Categorical,
        lambda x: list(torch.tensor(x)),
        lambda x: pd.Series(x, index=x),
        lambda x: pd.Series(x, dtype="Int64"),
        lambda x: np.array(x, float),
    ],
)
def test_protocol_reads_labels_by_position(convert):
    assert MatchProtocol([7], convert([7, 122, 7]), [1], convert([1, 2, 12])).get_match_indices(0).tolist() == [
        2
    ]


def test_protocol_compares_text_exactly():
    assert MatchProtocol(["7"], ["007", "7", "bob"]).get_match_indices(0).tolist() == [1]


def test_missing_camera_equals_no_other():
    assert MatchProtocol([1], [1, 1, 1], [None], [None, 1, 2]).get_match_indices(0).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (([1], [2]), "none of the query identities"),
        (([1], [1], None, None, [0], [0]), "the query itself"),
        (([1], ["1"]), "text, the other numbers"),
        (([1], [1, 1], ["1"], [1, 2]), "query_cameras and gallery_cameras is text"),
        (([1], [1, None]), "1 of query_ids and gallery_ids are None or NaN"),
        (([1], [1], [1], None), "both query_cameras and gallery_cameras"),
        (([1], [1], [1], [1, 2]), "gallery_cameras has 2 labels for 1 gallery"),
        (([], [1]), "0 queries"),
    ],
)
def test_protocol_rejects_invalid_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        MatchProtocol(*labels)
