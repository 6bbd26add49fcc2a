"""Divide the cases of a test between `make test` and `make test-breadth`."""

import pytest


def split(cases, *core):
    """Cases for `parametrize`, all marked `breadth` except those in `core`, which defaults to the first."""
    cases = list(cases)
    core = core or cases[:1]
    assert all(case in cases for case in core), f"{core} are not all among the cases"
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]), marks=[] if case in core else pytest.mark.breadth
        )
        for case in cases
    ]
