"""A filter's table behaves like a plain data frame."""

import pandas as pd
import pytest

from vgosl.inference.gallery_inputs import evaluate_filter
from vgosl.inference.gallery_table import to_columns, to_frame

COLUMNS = to_columns(
    {
        "id": ["a", "b", "c", "d"],
        "label": ["7", 7, None, "Ann"],
        "zone": ["Ann", None, None, "Ann\0"],
        "score": [0.5, None, 1.0, 7.0],
        "time": [pd.Timestamp("2027-01-09"), None, pd.Timestamp("2027-01-10"), None],
    }
)
FILTERS = {
    "text": lambda table: table.label == "7",
    "not text": lambda table: table["zone"] != "Ann",
    "trailing null character": lambda table: table.zone == "Ann\0",
    "number": lambda table: table.label != 7,
    "two columns": lambda table: table.label != table.zone,
    "missing number": lambda table: table.score != 0.5,
    "number and text": lambda table: table.score == "7",
    "timestamp": lambda table: table.time != "2027-01-09",
    "derived column": lambda table: table.zone.str.lower() != "ann",
    "membership": lambda table: table.label.isin(["Ann", 7]) & (table.id != "d"),
    "expression": lambda table: table.eval("zone != 'Ann' and score > 0.7"),
    "row function": lambda table: table.apply(lambda row: (row == "Ann").any(), axis=1),
}


@pytest.mark.parametrize("where", FILTERS.values(), ids=FILTERS)
def test_filter_equals_plain_data_frame(where):
    assert evaluate_filter(where, COLUMNS).tolist() == where(to_frame(COLUMNS)).tolist()
