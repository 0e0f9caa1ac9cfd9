"""Agreeing on which ranks are left, and letting restarted ones back in. No rank is special.

Each rank tells all others the facts that it knows. When they call for another group, the round
ends. The next one starts once all of the new group have proposed that same group.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from loftnn.comm.activity import ActivityCounter, patience_seconds
from loftnn.comm.rendezvous import Group, Rendezvous
from loftnn.comm.transport import Transport
from loftnn.errors import InputError, PeerLostError
from loftnn.net.identity import PeerId
from loftnn.net.peer import Event, Note, Peer
from loftnn.net.reactor import BEAT_SECONDS
from loftnn.recovery.quorum import Facts
from loftnn.serialization import from_json, to_json
from loftnn.units import format_ranks

MOST_RANKS = 64  # each keeps in touch with each
_CLASSES = (Facts, PeerId, frozenset)

log = logging.getLogger("loftnn")


class Invited(Exception):
    """The job runs already, and its ranks have found this process."""


class Round(NamedTuple):
    """The peers that are to form a group, by rank."""

    number: int
    group: list[PeerId]


class CutOff(PeerLostError):
    """This rank may not go on. The `fellows` are those that it still hears, and that may not."""

    fellows: Round


class Membership:
    """This rank's view of who is in the job. It hears from the others on the reactor's thread.

    In a site, only its `ranks` take part.
    """

    def __init__(self, rendezvous: Rendezvous, ranks: Collection[int] | None) -> None:
        process, self._node = rendezvous.process, rendezvous.node
        if len(ranks or range(process.world_size)) > MOST_RANKS:
            raise InputError(
                f"recovery= is for up to {MOST_RANKS} ranks, and this job has "
                f"{process.world_size}. Save checkpoints instead."
            )
        self.identity, self.timeout_seconds = self._node.identity, process.timeout.total_seconds()
        self._changed = threading.Condition()
        self._facts, self._round = Facts(), -1
        self.group: list[PeerId] = []
        self._candidates: list[PeerId] = []  # when the group was chosen
        # The last group that surely met, and later ones that other ranks may think did.
        self._earlier: list[list[PeerId]] = []
        self._their_facts: dict[PeerId, Facts] = {}
        self._proposals: dict[PeerId, Note] = {}
        self._join_requests: set[PeerId] = set()
        self._asking_to_join = False
        self._transport: Transport | None = None  # of the present round
        self.inviting, self._channel = True, rendezvous.channel_name("recovery")
        self._ranks, self._patience_seconds = ranks, patience_seconds(self.timeout_seconds)
        self._own_work, self._others_work = ActivityCounter(), ActivityCounter()
        self.may_resign = True  # the only rank with data may not, since the job would end
        self._counts: dict[int, int] = {}  # of each rank's work
        self._is_regrouping, self._awaited_since = False, 0.0
        self._node.open(self._channel, self, self.timeout_seconds, self._on_beat, lasting=True)
        # It may have come back at another address.
        for rank in filter(self._takes_part, list(self._node.dialler.known)):
            self._node.meet(self._channel, rank)

    def check_invitation(self) -> None:
        """Raises `Invited` once a job that runs without this process has been heard from."""
        with self._changed:
            if self._facts.admitted and self.identity not in self._facts.admitted:
                raise Invited

    def begin(self, group: list[PeerId]) -> None:
        """Starts the first round, with all ranks of the job."""
        with self._changed:
            self._round, self.group, self._earlier = 0, group, [group]
            self._learn(Facts(0, frozenset(group)))
            early = [peer.identity for peer in list(self._node.peers.values()) if peer.in_contact]
            self._tell(
                self._facts_note(), {p for p in early if self._takes_part(p[0])} - set(group)
            )

    def ask_to_join(self) -> None:
        """On a restarted rank, sends a join request to all, and returns once it is let in."""
        with self._changed:
            self._asking_to_join = True
            self._node.flood(self._channel, {"kind": "join request"})
            while self.identity not in self._facts.admitted:
                peers = self._peers(self._facts.candidates())
                if self._facts.ending or all(
                    peer.ended or peer.quiet_seconds > self.timeout_seconds for peer in peers
                ):
                    raise PeerLostError(
                        f"The job ended, or fell silent, before rank {self.identity.global_rank} "
                        "could rejoin it."
                    )
                self._changed.wait(BEAT_SECONDS)

    def join_requests(self) -> list[PeerId]:
        """The peers that wait to be let in, and that this rank can reach."""
        with self._changed:
            self._join_requests -= self._facts.admitted
            return [peer.identity for peer in self._peers(self._join_requests) if peer.in_contact]

    def admit(self, peers: Iterable[PeerId]) -> None:
        """Lets them in, which ends the round. The whole group calls this with the same peers."""
        with self._changed:
            self._learn(Facts(self._round + 1, frozenset(peers)))

    def expel(self, peers: Iterable[PeerId]) -> None:
        with self._changed:
            self._learn(Facts(dead=frozenset(peers)))

    def end_job(self, why: str) -> None:
        with self._changed:
            self._learn(Facts(self._facts.round + 1, ending=self._facts.ending or why))

    def next_round(self) -> Round:
        """Ends the present round. Raises if this rank is not among those that go on."""
        with self._changed:
            self._transport, self._is_regrouping = None, True
            self._learn(Facts(self._round + 1))
            self._wait(self._all_agree_on_reach, "say whom they hear")
            facts, group, own = self._facts, self._facts.group(), self.identity
            if facts.ending:
                raise PeerLostError(facts.ending)
            if own not in group or not all(facts.outvotes(group, e) for e in self._earlier):
                error, others = CutOff(self._why_out()), set(group if own not in group else ())
                near = (p for p in facts.candidates() if facts.hears(own, p) and p not in others)
                error.fellows = Round(facts.round, sorted({own, *near}))
                raise error
            self._round, self.group, self._candidates = facts.round, group, facts.candidates()
            return Round(facts.round, group)

    def propose(self, round: Round, card: Note, is_last: bool = False) -> Group:
        """Sends this rank's card to the round's group, and returns once all propose that group.

        Ranks that meet only to write a last checkpoint do not wait long for each other.
        """
        own = {"kind": "proposal", "of": [round.number, *map(list, round.group)], "card": card}

        def agreed() -> bool:
            return all(self._proposals.get(peer, {}).get("of") == own["of"] for peer in round.group)

        with self._changed:
            self._proposals[self.identity] = own
            self._tell(own, round.group)
            if is_last and not self._changed.wait_for(agreed, min(self.timeout_seconds, 30)):
                raise PeerLostError("The ranks that are cut off have not met.")
            self._wait(lambda: agreed() or self._facts.round > round.number, "form a new group")
            if self._facts.round > round.number and not is_last:
                raise PeerLostError("Another rank was lost while the rest regrouped.")
            self._earlier.append(round.group)
            return Group(round.group, [self._proposals[peer]["card"] for peer in round.group])

    def confirm(self, transport: Transport) -> None:
        """Records that the whole group has met. Its transport will fail when the round ends."""
        with self._changed:
            self._earlier, self._transport = [self.group], transport
            self._is_regrouping, self._awaited_since = False, 0.0
            self._learn(Facts(out=frozenset(self._candidates) - set(self.group)))
            self._interrupt_if_over()

    def is_outlived(self) -> bool:
        """Whether the job was ended on purpose, or others have said that they go on without it."""
        with self._changed:
            return bool(self._facts.ending) or self.identity in self._facts.out | self._facts.dead

    def close(self) -> None:
        """Leaves. The others take this rank for dead."""
        self._node.leave(self._channel)

    def _takes_part(self, rank: int) -> bool:
        return self._ranks is None or rank in self._ranks

    def _on_beat(self) -> int:
        """Gives this rank's count of work. One that keeps the others waiting in vain resigns."""
        with self._changed:
            count, now = self._own_work.read(False), time.monotonic()
            is_awaited = self._awaited_since and now > self._awaited_since + self.timeout_seconds
            is_idle = now > self._own_work.advanced_at + self._patience_seconds
            if (
                is_awaited
                and is_idle
                and self.may_resign
                and self.group
                and not self._is_regrouping
            ):
                self._awaited_since = 0.0
                log.warning(
                    "Rank %d has done nothing for %g s, so the others go on without it.",
                    self.identity.global_rank,
                    self._patience_seconds,
                )
                self.expel([self.identity])
            return count

    def _peers(self, wanted: Iterable[PeerId]) -> list[Peer]:
        identities = set(wanted)
        return [peer for peer in list(self._node.peers.values()) if peer.identity in identities]

    def _wait(self, ready: Callable[[], bool], what: str) -> None:
        seconds, start = 2 * self.timeout_seconds + self._patience_seconds, time.monotonic()
        while not ready():
            if time.monotonic() > max(start, self._others_work.advanced_at) + seconds:
                raise PeerLostError(
                    f"Rank {self.identity.global_rank} waited {seconds:g} s for the other ranks to "
                    f"{what}. Every rank must keep making calls; or raise TIMEOUT_SECONDS."
                )
            self._changed.wait(BEAT_SECONDS)

    def _all_agree_on_reach(self) -> bool:
        facts, own = self._facts, self.identity
        if facts.ending or own not in (candidates := facts.candidates()):
            return True
        heard = (peer for peer in candidates if peer != own and facts.hears(own, peer))
        return all(
            self._their_facts.get(peer, Facts()).unreachable == facts.unreachable for peer in heard
        )

    def _why_out(self) -> str:
        facts, own = self._facts, self.identity
        silent = {peer.global_rank for peer in facts.admitted if not facts.hears(own, peer)}
        reason = "The others have gone on without it"
        if silent:
            reason = f"It has not heard {format_ranks(silent)} for {self.timeout_seconds:g} s"
        return (
            f"Rank {own.global_rank} is not with the majority, which alone may go on. {reason}. "
            "Start it again to rejoin."
        )

    def _tell(self, note: Note, peers: Iterable[PeerId]) -> None:
        for peer in peers:
            if peer != self.identity:
                self._node.send(self._channel, peer.global_rank, note, peer.incarnation)

    def _facts_note(self) -> Note:
        return {"kind": "facts", "facts": to_json(self._facts, classes=_CLASSES)}

    def _interrupt_if_over(self) -> None:
        if self._transport and self._facts.round > self._round:
            self._transport.broadcast_error(PeerLostError("The ranks regroup."))

    def _learn(self, news: Facts) -> None:
        """Adds the news, and what follows from them. If that is anything, it tells the others."""
        before, facts, own = self._facts, self._facts | news, self.identity
        for new in facts.admitted - before.admitted:
            is_candidate = new not in facts.dead | facts.out
            if new.global_rank != own.global_rank:  # a lost rank is looked for, in case it restarts
                self._node.meet(self._channel, *(new if is_candidate else new[:1]))
            elif new != own and is_candidate:  # this process has its rank
                facts |= Facts(dead=frozenset([new]))
        if own in (candidates := facts.candidates()):
            peers = self._peers(candidates)
            # A partition shows to one rank first. The others need not wait out their own timeouts.
            limit = self.timeout_seconds / (2 if facts.unreachable != before.unreachable else 1)
            silent = (peer for peer in peers if peer.stalled and peer.quiet_seconds >= limit)
            facts |= Facts(
                dead=frozenset(peer.identity for peer in peers if peer.ended),
                unreachable=frozenset(frozenset((own, peer.identity)) for peer in silent),
            )
        if facts.round == self._round and facts.group() != self.group:
            facts |= Facts(facts.round + 1)
        self._facts = facts
        if facts != before:
            # Those that have just been left out hear of it too.
            self._tell(self._facts_note(), {*before.candidates(), *candidates})
            self._interrupt_if_over()
        self._changed.notify_all()

    def on_note(self, peer: Peer, note: Note) -> None:
        with self._changed:
            if note["kind"] == "join request":
                self._join_requests.add(peer.identity)
            elif note["kind"] == "proposal":
                self._proposals[peer.identity] = note
                if note["of"][0] > self._round and peer.identity in self.group:
                    self._awaited_since = self._awaited_since or time.monotonic()
                self._changed.notify_all()
            else:
                facts = from_json(note["facts"], classes=_CLASSES)
                known = peer.identity in self._facts.admitted or self.identity in facts.admitted
                if known or not self.group:
                    self._their_facts[peer.identity] = facts
                    self._learn(facts)

    def on_event(self, peer: Peer, event: Event) -> None:
        if not self._takes_part(peer.rank):
            return
        with self._changed:
            if event is Event.BEAT and peer.identity in self.group:
                count = peer.statuses.get(self._channel, 0)
                if self._counts.get(peer.rank) != count:
                    self._counts[peer.rank] = count
                    self._others_work.advance()
            elif event is Event.ARRIVED:
                if self._asking_to_join and not self.group:
                    self._tell({"kind": "join request"}, [peer.identity])
                if self.group and self.inviting:
                    self._tell(self._facts_note(), [peer.identity])
            elif event in (Event.DIED, Event.LEFT):
                self._join_requests.discard(peer.identity)
                for table in (self._their_facts, self._proposals):
                    table.pop(peer.identity, None)
                self._learn(Facts(dead=frozenset([peer.identity] if peer.incarnation else [])))
            elif event is Event.SILENT:
                pair = frozenset((self.identity, peer.identity))
                counts = pair <= set(self._facts.candidates())
                self._learn(Facts(unreachable=frozenset([pair] if counts else [])))
