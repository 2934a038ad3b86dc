"""Thinning the trace file. Apart from the `cuda` tests, which must load where hypothesis is not installed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_gpustats._memory.callback import thinned


@pytest.mark.slow
@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=40), st.integers(1, 300))
def test_thinning_fits_and_keeps_the_last_line(sizes, most):
    lines = [bytes([index]) * size for index, size in enumerate(sizes)]
    kept = thinned(lines, most)
    assert kept[-1] == lines[-1]
    assert kept == sorted(set(kept) & set(lines))
    assert len(kept) == 1 or sum(map(len, kept)) <= most
    assert (lines[0] in kept) == (len(lines) == 1 or sizes[0] + sizes[-1] <= most)
