"""Marks for some cases of a parametrised test."""

from itertools import product

import pytest

BACKENDS = ("reference", "triton")


def slow_where(repeats, *axes):
    """Every combination of the `axes`. Those for which `repeats` holds are marked slow."""
    return [pytest.param(*case, marks=[pytest.mark.slow] if repeats(*case) else []) for case in product(*axes)]


def mark_slow(names, *repeats):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in repeats)) for name in names]
