import pytest

from vgosl.experiments.train import dry_run
from vgosl.methods.registry import configure
from vgosl.reporting.run_sets import train_rows

ROWS = {"Baseline": {"method": "baseline"}, "Longer": {"method": "baseline", "epochs": 9}}


@pytest.mark.parametrize("seeds", [0, -1, True, 1.5, "3", [], [1, 1]])
def test_train_rows_rejects_invalid_seeds(seeds):
    with pytest.raises(ValueError, match="seeds must be"):
        train_rows(ROWS, seeds=seeds)


def test_train_rows_rejects_string_overrides():
    with pytest.raises(ValueError, match="overrides must be"):
        train_rows(ROWS, overrides="epochs=2")


def test_train_rows_counts_seeds_from_the_default_seed():
    with dry_run() as requests:
        train_rows({"one": {"method": "baseline"}}, seeds=2)
    assert [request["seed"] for request in requests] == [configure().seed, configure().seed + 1]


def test_train_rows_gives_single_seed_rows_the_first_seed():
    with dry_run() as requests:
        train_rows(ROWS, seeds=[4, 7], overrides={"epochs": 2}, single_seed_rows=["Baseline"])
    assert [(request["epochs"], request["seed"]) for request in requests] == [(2, 4), (9, 4), (9, 7)]
