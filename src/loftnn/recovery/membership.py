"""Agreeing on which ranks are left, and letting restarted ones back in. No rank is special.

Each rank tells all others the facts that it knows. When they call for another group, the round
ends. The next one starts once all of the new group have proposed that same group.
"""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from loftnn.comm.activity import patience_seconds
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError, PeerLostError
from loftnn.net.control import BEAT_SECONDS, Event, Peer
from loftnn.net.fixed_ports import control_on_fixed_port
from loftnn.net.wire import Note
from loftnn.recovery.quorum import Facts
from loftnn.units import format_ranks

MOST_RANKS = 64  # each keeps in touch with each


class Invited(Exception):
    """The job runs already, and its ranks have found this process."""


@dataclass
class Round:
    """The gathering of one group."""

    number: int
    lives: list[str]
    rank: int
    size: int
    timeout_seconds: float
    global_ranks: Sequence[int]
    membership: "Membership"

    def exchange(self, topic: str, text: str) -> list[str]:
        return self.membership.propose(self, text)


class Membership:
    """`on_end` is called, on another thread, when the present group can no longer go on."""

    def __init__(self, process: ProcessConfiguration) -> None:
        if process.world_size > MOST_RANKS:
            raise InputError(
                f"recovery= is for up to {MOST_RANKS} ranks, and this job has "
                f"{process.world_size}. Save checkpoints instead."
            )
        self._rank, self._timeout_seconds = process.rank, process.timeout.total_seconds()
        self._changed = threading.Condition()
        self._facts, self._round = Facts(), -1
        self._group: list[str] = []
        self._candidates: list[str] = []  # when the group was chosen
        # The last group that surely met, and later ones that other ranks may think did.
        self._earlier: list[list[str]] = []
        self._echoes: dict[str | None, Facts] = {}
        self._proposals: dict[str | None, Note] = {}
        self._knocks: set[str | None] = set()
        self._knocking = False
        self.hosts: dict[int, str] = {}
        self.on_end: Callable[[], None] = lambda: None
        self.inviting = True
        self._control = control_on_fixed_port(
            "recovery", process, self.hosts, self._hear, self._notice
        )
        self.incarnation = self._control.incarnation
        self._control.start()

    @property
    def group(self) -> list[str]:
        return list(self._group)

    def check_invitation(self) -> None:
        with self._changed:
            if self._facts.ranks and self.incarnation not in self._facts.ranks:
                raise Invited

    def found(self, lives: Sequence[str], hosts: Sequence[str]) -> None:
        """At the start of the job, with those of all ranks."""
        with self._changed:
            self._round, self._group, self._earlier = 0, list(lives), [list(lives)]
            self._meet(hosts)
            self._learn(Facts(0, {incarnation: rank for rank, incarnation in enumerate(lives)}))

    def knock(self) -> None:
        """On a restarted rank. Returns once it is let in."""
        with self._changed:
            self._knocking = True
            self._control.flood({"kind": "knock"})
            while self.incarnation not in self._facts.ranks:
                peers = [p for p in self._peers() if p.incarnation in self._facts.candidates()]
                if self._facts.ending or all(
                    p.ended or p.quiet_seconds > self._timeout_seconds for p in peers
                ):
                    raise PeerLostError(
                        f"The job ended, or fell silent, before rank {self._rank} could rejoin it."
                    )
                self._changed.wait(BEAT_SECONDS)

    def knocking(self) -> dict[str, int]:
        """The ranks of the lives that wait to be let in."""
        with self._changed:
            self._knocks -= self._facts.ranks.keys()
            peers = (p for p in self._peers() if p.incarnation in self._knocks and p.in_contact)
            return {str(peer.incarnation): peer.rank for peer in peers}

    def admit(self, ranks: dict[str, int]) -> None:
        """The whole group calls this, with the same. It ends the round."""
        with self._changed:
            self._learn(Facts(self._round + 1, ranks))

    def expel(self, lives: Iterable[str]) -> None:
        with self._changed:
            self._learn(Facts(dead=frozenset(lives)))

    def end_job(self, why: str) -> None:
        with self._changed:
            self._learn(Facts(self._facts.round + 1, ending=self._facts.ending or why))

    def next_round(self) -> Round:
        """Ends the present round. Raises if this rank is not among those that go on."""
        with self._changed:
            self.on_end = lambda: None
            self._learn(Facts(self._round + 1))
            self._wait(self._is_settled, "say whom they hear")
            facts, group = self._facts, self._facts.group()
            if facts.ending:
                raise PeerLostError(facts.ending)
            if self.incarnation not in group or not all(
                facts.outvotes(group, e) for e in self._earlier
            ):
                self.expel([self.incarnation])
                raise PeerLostError(self._why_out())
            self._round, self._group, self._candidates = facts.round, group, facts.candidates()
            global_ranks = [facts.ranks[incarnation] for incarnation in group]
            place, seconds = group.index(self.incarnation), self._timeout_seconds
            return Round(facts.round, group, place, len(group), seconds, global_ranks, self)

    def propose(self, round: Round, text: str) -> list[str]:
        own = {"kind": "proposal", "of": [round.number, round.lives], "text": text}

        def agreed() -> bool:
            return all(
                self._proposals.get(incarnation, {}).get("of") == own["of"]
                for incarnation in round.lives
            )

        with self._changed:
            self._proposals[self.incarnation] = own
            self._tell(own, round.lives)
            self._wait(lambda: agreed() or self._facts.round > round.number, "form a new group")
            if self._facts.round > round.number:
                raise PeerLostError("Another rank was lost while the rest regrouped.")
            self._earlier.append(round.lives)
            return [self._proposals[incarnation]["text"] for incarnation in round.lives]

    def confirm(self, on_end: Callable[[], None]) -> None:
        """Once every rank of the group is known to have seen all proposals."""
        with self._changed:
            self._earlier, self.on_end = [self._group], on_end
            self._learn(Facts(out=frozenset(self._candidates) - set(self._group)))
            if self._facts.round > self._round:
                on_end()

    def close(self) -> None:
        """The others take this rank for dead."""
        self._control.close()

    def _peers(self) -> list[Peer]:
        return list(self._control.peers.values())

    def _meet(self, hosts: Sequence[str]) -> None:
        self.hosts.update(enumerate(hosts))
        for rank in self.hosts.keys() - {self._rank}:
            self._control.meet(rank)

    def _wait(self, ready: Callable[[], bool], what: str) -> None:
        seconds = self._timeout_seconds + patience_seconds(self._timeout_seconds)
        deadline = time.monotonic() + seconds
        while not ready():
            if time.monotonic() > deadline:
                self.expel([self.incarnation])
                raise PeerLostError(
                    f"Rank {self._rank} waited {seconds:g} s for the other ranks to {what}. "
                    "Every rank must keep making calls; or raise TIMEOUT_SECONDS."
                )
            self._changed.wait(BEAT_SECONDS)

    def _is_settled(self) -> bool:
        facts = self._facts
        if facts.ending or self.incarnation not in (candidates := facts.candidates()):
            return True
        heard = (
            incarnation
            for incarnation in candidates
            if incarnation != self.incarnation and facts.hears(self.incarnation, incarnation)
        )
        return all(self._echoes.get(incarnation, Facts()).cut == facts.cut for incarnation in heard)

    def _why_out(self) -> str:
        facts = self._facts
        silent = {
            r
            for incarnation, r in facts.ranks.items()
            if not facts.hears(self.incarnation, incarnation)
        }
        reason = "The others have gone on without it"
        if silent:
            reason = f"It has not heard {format_ranks(silent)} for {self._timeout_seconds:g} s"
        return (
            f"Rank {self._rank} is not with the majority, which alone may go on. {reason}. "
            "Start it again to rejoin."
        )

    def _tell(self, note: Note, lives: Iterable[str]) -> None:
        for incarnation in lives:
            if incarnation != self.incarnation:
                self._control.send(self._facts.ranks[incarnation], note, incarnation)

    def _report(self) -> Note:
        hosts = [self.hosts[rank] for rank in sorted(self.hosts)]
        return {"kind": "facts", "facts": self._facts.as_json(), "hosts": hosts}

    def _learn(self, news: Facts) -> None:
        before, facts = self._facts, self._facts | news
        for incarnation in facts.ranks.keys() - before.ranks.keys() - facts.dead - facts.out:
            if (rank := facts.ranks[incarnation]) != self._rank:
                self._control.meet(rank, incarnation=incarnation)
            elif incarnation != self.incarnation:  # this process has its port
                facts |= Facts(dead=frozenset([incarnation]))
        candidates = facts.candidates()
        if self.incarnation in candidates:
            peers = [peer for peer in self._peers() if peer.incarnation in candidates]
            # A partition shows to one rank first. The others need not wait out their own timeouts.
            limit = self._timeout_seconds / (2 if facts.cut != before.cut else 1)
            silent = (peer for peer in peers if peer.stalled and peer.quiet_seconds >= limit)
            facts |= Facts(
                dead=frozenset(str(peer.incarnation) for peer in peers if peer.ended),
                cut=frozenset(
                    frozenset((self.incarnation, str(peer.incarnation))) for peer in silent
                ),
            )
        if facts.round == self._round and facts.group() != self._group:
            facts |= Facts(facts.round + 1)
        self._facts = facts
        if facts != before:
            # Those that have just been left out hear of it too.
            self._tell(self._report(), {*before.candidates(), *candidates})
            if facts.round > self._round:
                self.on_end()
        self._changed.notify_all()

    def _hear(self, peer: Peer, note: Note) -> None:
        with self._changed:
            if note["kind"] == "knock":
                self._knocks.add(peer.incarnation)
            elif note["kind"] == "proposal":
                self._proposals[peer.incarnation] = note
                self._changed.notify_all()
            elif (
                not self._group
                or peer.incarnation in self._facts.ranks
                or self.incarnation in note["facts"][1]
            ):
                self._echoes[peer.incarnation] = facts = Facts.from_json(note["facts"])
                if not self.hosts:
                    self._meet(note["hosts"])
                self._learn(facts)

    def _notice(self, peer: Peer, event: Event) -> None:
        with self._changed:
            if event is Event.ARRIVED:
                if self._knocking and not self._group:
                    self._control.send(peer.rank, {"kind": "knock"}, peer.incarnation)
                if self._group and self.inviting:
                    self._control.send(peer.rank, self._report(), peer.incarnation)
            elif event in (Event.DIED, Event.LEFT):
                self._knocks.discard(peer.incarnation)
                for table in (self._echoes, self._proposals):
                    table.pop(peer.incarnation, None)
                self._learn(Facts(dead=frozenset([peer.incarnation] if peer.incarnation else [])))
            elif event is Event.SILENT:
                self._learn(Facts(cut=self._cut_from(peer)))

    def _cut_from(self, peer: Peer) -> frozenset[frozenset[str]]:
        pair = frozenset((self.incarnation, str(peer.incarnation)))
        return frozenset([pair] if pair <= set(self._facts.candidates()) else [])
