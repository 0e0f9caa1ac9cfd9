"""Putting some cases of a test into `make test-slow` or `make test-long`."""

import pytest


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def long(*values, **options):
    return pytest.param(*values, marks=pytest.mark.long, **options)


def quick_only(quick, cases):
    """`cases`, of which all but those in `quick` are slow."""
    assert all(case in cases for case in quick)
    return [case if case in quick else slow(case) for case in cases]
