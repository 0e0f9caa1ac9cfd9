"""Who goes on after a partition."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from loftnn.net.identity import PeerId
from loftnn.recovery.membership import _CLASSES
from loftnn.recovery.quorum import Facts
from loftnn.serialization import from_json, to_json


@given(st.data(), st.integers(2, 7))
def test_at_most_one_side_of_a_partition_goes_on_and_a_majority_always_does(data, count):
    peers = [PeerId(rank, f"process {9 - rank}") for rank in range(count)]
    sides = data.draw(st.lists(st.integers(0, 2), min_size=count, max_size=count))
    dead = data.draw(st.sets(st.sampled_from(peers), max_size=count - 1))
    going = []
    for side in set(sides):
        own = {peer for peer, place in zip(peers, sides, strict=True) if place == side}
        known = dead & own | data.draw(st.sets(st.sampled_from(peers))) & dead
        alive, others = own - dead, set(peers) - own - known
        unreachable = frozenset(map(frozenset, itertools.product(alive, others)))
        facts = Facts(0, frozenset(peers), frozenset(known), unreachable=unreachable)
        facts = from_json(to_json(facts, classes=_CLASSES), classes=_CLASSES)
        goes = bool(alive) and set(facts.group()) == alive and facts.outvotes(alive, peers)
        lowest = min(alive | others, key=peers.index, default=None)
        assert goes == (len(alive) > len(others) or (len(alive) == len(others) and lowest in alive))
        going += [side] * goes
    assert len(going) <= 1
