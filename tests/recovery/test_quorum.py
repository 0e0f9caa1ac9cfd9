"""Who goes on after a partition."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from loftnn.recovery.quorum import Facts


@given(st.data(), st.integers(2, 7))
def test_at_most_one_side_of_a_partition_goes_on_and_a_majority_always_does(data, count):
    lives = [f"life {9 - rank}" for rank in range(count)]
    sides = data.draw(st.lists(st.integers(0, 2), min_size=count, max_size=count))
    dead = data.draw(st.sets(st.sampled_from(lives), max_size=count - 1))
    going = []
    for side in set(sides):
        own = {life for life, place in zip(lives, sides, strict=True) if place == side}
        known = dead & own | data.draw(st.sets(st.sampled_from(lives))) & dead
        alive, others = own - dead, set(lives) - own - known
        cut = frozenset(map(frozenset, itertools.product(alive, others)))
        facts = Facts(0, {life: n for n, life in enumerate(lives)}, frozenset(known), cut=cut)
        facts = Facts.from_json(facts.as_json())
        goes = bool(alive) and set(facts.group()) == alive and facts.outvotes(alive, lives)
        lowest = min(alive | others, key=lives.index, default=None)
        assert goes == (len(alive) > len(others) or (len(alive) == len(others) and lowest in alive))
        going += [side] * goes
    assert len(going) <= 1
