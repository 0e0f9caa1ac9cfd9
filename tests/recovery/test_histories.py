"""The membership of several ranks, on random histories of faults, with no socket and no clock."""

import itertools
import json
import random
from collections import defaultdict, deque
from types import SimpleNamespace

import pytest

from loftnn import PeerLostError, ProcessConfiguration
from loftnn.net.identity import PeerId
from loftnn.net.peer import Event
from loftnn.recovery.membership import CutOff, Membership


class Waits(Exception):
    pass


class Rank:
    """It stands in for the node, the transport and the supervisor."""

    def __init__(self, identity, count, queues):
        self.identity, self._queues, self.peers = identity, queues, {}
        self.rank, self.incarnation = identity
        self.dialler, self.state, self.round = SimpleNamespace(known={}), "training", None
        process = ProcessConfiguration(self.rank, 0, count)
        self.membership = Membership(
            SimpleNamespace(process=process, node=self, channel_name=str), None
        )
        self.membership._wait = self._wait

    def open(self, *_, **__):
        pass

    meet = open

    def send(self, _channel, rank, note, incarnation):
        self._queues[self.identity, (rank, incarnation)].append(json.loads(json.dumps(note)))

    def broadcast_error(self, _error):
        self.state = "regrouping" if self.state == "training" else self.state

    def _wait(self, ready, _what):
        if not ready():
            raise Waits

    def act(self, met):
        """Does what the supervisor would do next. `met` has who has got through each proposal."""
        membership = self.membership
        try:
            if self.state == "joining" and self.identity in membership._facts.admitted:
                self.state = "regrouping"
            elif self.state == "regrouping":
                self.round, self.state = membership.next_round(), "proposing"
            elif self.state == "proposing":
                membership.propose(self.round, {})
                met[str(self.round)].add(self.identity)
                self.state = "connecting"
            elif self.state == "connecting" and met[str(self.round)] == set(self.round.group):
                self.state = "training"
                membership.confirm(self)
        except Waits:
            pass
        except CutOff:
            self.state = "out"
            membership.expel([self.identity])
        except PeerLostError:
            self.state = "regrouping"


def play(seed):
    """How many different groups have trained. No two may ever do so at once."""
    seeded, queues, met = random.Random(seed), defaultdict(deque), defaultdict(set)
    count, cut, groups = seeded.randint(2, 6), set(), set()
    whole = []
    ranks = [Rank(PeerId(rank, "a"), count, queues) for rank in range(count)]
    for rank in ranks:
        rank.membership.begin([other.identity for other in ranks])
        rank.membership.confirm(rank)
    for moment in range(2500):
        (own, other), luck = seeded.sample(ranks, 2), seeded.random()
        pair = frozenset((own.rank, other.rank))
        if luck < 0.004:
            side = set(seeded.sample(range(count), seeded.randint(1, count - 1)))
            cut |= set(map(frozenset, itertools.product(side, set(range(count)) - side)))
        elif luck < 0.012:
            cut ^= {pair}
        elif luck < 0.014:
            own.state = "dead"
        elif own.state == "dead":
            if (
                luck < 0.04
                and whole
                and own.rank not in [peer.global_rank for peer in whole[0][1:]]
            ):
                ranks.append(new := Rank(PeerId(own.rank, str(moment)), count, queues))
                new.state = "joining"
                for member in (rank for rank in ranks if rank.identity in whole[0][1:]):
                    member.membership.admit([new.identity])
        elif luck < 0.015 and own.state == "training":  # it hangs, and resigns
            own.state = "out"
            own.membership.expel([own.identity])
        elif luck < 0.021 and own.state in ("training", "connecting"):  # its transport fails
            own.state = "regrouping"
        elif luck < 0.3:
            own.act(met)
        elif pair in cut:
            luck < 0.4 and own.membership.on_event(other, Event.SILENT)
        elif notes := queues[other.identity, own.identity]:
            own.membership.on_note(other, notes.popleft())
        elif other.state == "dead":
            own.membership.on_event(other, Event.DIED)
        now = defaultdict(set)
        for rank in (rank for rank in ranks if rank.state == "training"):
            now[(rank.membership._round, *rank.membership.group)].add(rank.identity)
        whole = [key for key, members in now.items() if members == set(key[1:])]
        assert len(whole) <= 1, f"seed {seed}: {whole}"
        groups.update(key[1:] for key in whole)
    return len(groups)


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 200), marks=pytest.mark.slow)])
def test_two_groups_never_both_go_on(seeds):
    assert sum(play(seed) > 1 for seed in seeds) > len(seeds) / 3


def test_the_histories_would_show_a_rank_that_takes_silence_for_death(monkeypatch):
    on_event = Membership.on_event
    monkeypatch.setattr(
        Membership, "on_event", lambda own, peer, _: on_event(own, peer, Event.DIED)
    )
    with pytest.raises(AssertionError, match="seed"):
        list(map(play, range(60)))
