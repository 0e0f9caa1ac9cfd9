"""Where the copies of a snapshot go."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from loftnn.recovery.snapshots import copies_for


@given(st.integers(3, 12))
def test_two_copies_outlive_any_two_ranks_and_any_row_of_up_to_half(count):
    holders = {str(rank): {rank: None} for rank in range(count)}
    moves = copies_for(holders, count, 2)
    rows = [{(first + n) % count for n in range(count // 2)} for first in range(count)]
    for lost in [*map(set, itertools.combinations(range(count), 2)), *rows]:
        assert all({m.sink for m in moves if m.source == rank} - lost for rank in lost)
