"""`--where` selects what the same comparison selects in pandas, and rejects everything else."""

import pandas as pd
import pytest

from vgosl.cli.filters import Filter, apply_filters

TABLE = pd.DataFrame(
    {
        "camera": pd.Series(["door", "yard", "07", "7", None], dtype=object),
        "label": pd.Series(["Doe, J.", "O'Brien", 7, "=1+1", None], dtype=object),
        "tracklet": pd.Series(["9", "10", "11", "100", None], dtype=object),
        "frame": [1, 9, 10, 200, 2**60 + 1],
        "box score": [0.1, 0.5, 0.9, None, 1.0],
        "is_staff": [True, False, True, False, False],
        "time": pd.to_datetime(["2027-01-08", "2027-01-09", "2027-01-10", "2027-01-11", None]),
        "utc": pd.date_range("2027-01-09", periods=5, freq="h", tz="UTC"),
        "seconds": [0.0, 86_399.0, 86_400.0, 90_000.0, None],
    }
)


def select_rows(*texts):
    return TABLE.index[apply_filters(map(Filter.parse, texts), TABLE)].tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("camera=door", [0]),
        (" camera == door ", [0]),
        ("camera != 'door'", [1, 2, 3, 4]),
        ("camera=door, yard", [0, 1]),
        ("camera!=door,yard", [2, 3, 4]),
        ("camera=7", [3]),
        ("camera=", [4]),
        ("camera!=", [0, 1, 2, 3]),
        ('label="Doe, J."', [0]),
        ("label=O'Brien,7", [1, 2]),
        ("label='=1+1'", [3]),
        ("tracklet<11", [0, 1]),
        ("frame>=10", [2, 3, 4]),
        ("frame<=9.5", [0, 1]),
        (f"frame={2**60}", []),
        ("box score>0.5", [2, 4]),
        ("is_staff=True", [0, 2]),
        ("time>2027-01-09 00:00", [2, 3]),
        ("time=2027-01-09", [1]),
        ("utc<2027-01-09T03:00+01:00", [0, 1]),
        ("seconds>=1970-01-02", [2, 3]),
    ],
)
def test_filter_selects_expected_rows(text, expected):
    assert select_rows(text) == expected


def test_several_filters_intersect():
    assert select_rows("frame>1", "frame<200", "camera!=yard") == [2]


@pytest.mark.parametrize(
    "text",
    ["camera", "=door", "frame<", "frame<1,2", "frame=>3", "1<frame<3", "camera!=door and frame>3", "a='b"],
)
def test_parse_rejects_anything_but_one_comparison(text):
    with pytest.raises(ValueError, match="not one comparison"):
        Filter.parse(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("camrea=door", "Did you mean 'camera'"),
        ("frame>ten", "a number"),
        ("camera>5", "'door' is neither a number nor a timestamp"),
        ("is_staff=yes", "true or false"),
        ("time<01/02/2027", "2027-01-09T08:00"),
        ("time<2027-01-09T08:00Z", "no time zone"),
        ("utc<2027-01-09", "08:00Z"),
    ],
)
def test_filter_names_unknown_column_or_expected_type(text, message):
    with pytest.raises(ValueError, match=message):
        select_rows(text)


def test_filter_does_not_evaluate_its_value():
    assert select_rows("camera=str('door')") == []
    with pytest.raises(ValueError, match="a number"):
        select_rows("frame=4+5")
