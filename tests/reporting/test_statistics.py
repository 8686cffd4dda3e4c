import numpy as np
import pytest

from vgosl.reporting.statistics import bootstrap_difference

IDENTITIES = np.repeat(np.arange(60), 5)
SCORES = np.random.default_rng(0).random((3, 300))


def test_bootstrap_difference_of_equal_rows_is_zero():
    assert bootstrap_difference(SCORES, SCORES, IDENTITIES) == (0, 0, 0)


def test_bootstrap_difference_recovers_a_constant_offset():
    assert bootstrap_difference(SCORES - 0.1, SCORES, IDENTITIES.astype(str)) == pytest.approx([-0.1] * 3)


def test_bootstrap_difference_accepts_unequal_seed_counts():
    assert bootstrap_difference(SCORES[:2] - 0.9, SCORES, IDENTITIES).verdict == "worse"
