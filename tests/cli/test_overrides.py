"""NAME=VALUE arguments reach the config with the right types."""

import click
import pytest

from vgosl.cli.overrides import parse_overrides
from vgosl.config import FIELDS
from vgosl.methods.registry import BUILT_IN, configure


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("pretrained=FALSE", False),
        ("depth=none", None),
        ('mode="none"', "none"),
        ("device=cuda:0", "cuda:0"),
        ("init=2027", "2027"),
        ("init=hf://lab/model@a=b", "hf://lab/model@a=b"),
        ("image_size=[256, 128]", [256, 128]),
        ("tests=", []),
        ("tests=market1501,demo:partial", ["market1501", "demo:partial"]),
        ("epochs=len('abc')", "len('abc')"),
    ],
)
def test_value_has_expected_type(argument, expected):
    assert list(parse_overrides([argument]).values()) == [expected]


def test_existing_path_is_not_split_at_commas(tmp_path):
    (directory := tmp_path / "May, June").mkdir()
    assert parse_overrides([f"dataset={directory}"]) == {"dataset": str(directory)}


def test_size_selects_recipe():
    overrides = parse_overrides(["vgosl-fast", "size=small", "dataset=market1501", "profile=cpu"])
    assert configure(**overrides) == configure("vgosl-fast", size="small", dataset="market1501", profile="cpu")
    assert configure(**overrides).options.size == "small"


@pytest.mark.parametrize("method", BUILT_IN)
def test_every_field_and_option_can_be_given(method):
    expected = configure(method, profile="demo")
    values = {name: getattr(expected, name) for name in FIELDS} | dict(expected.options)
    values["tests"] = ",".join(expected.tests)
    assert configure(**parse_overrides(f"{name}={value}" for name, value in values.items())) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--epochs", "3"], "NAME=VALUE"), (["spt", "crops/"], "first argument"), (["lr=1", "lr=2"], "twice")],
)
def test_malformed_arguments_are_usage_errors(arguments, message):
    with pytest.raises(click.UsageError, match=message):
        parse_overrides(arguments)
