"""The one way in which ranks talk: numbered calls that succeed or fail on all ranks together."""

import contextlib
from collections.abc import Iterator
from typing import Any

from loftnn.comm.call import DIRECT_EXCHANGE_RANKS, Call
from loftnn.comm.connections import Connections
from loftnn.comm.consistency import SAME_EVERYWHERE, Invariants, digest_of
from loftnn.errors import LoftError, PeerLostError
from loftnn.net.link import Stamp


class Transport(Connections):
    """Makes calls over a group's connections. Every rank makes the same ones in the same order."""

    @contextlib.contextmanager
    def call(
        self,
        name: str,
        invariants: Invariants | None = None,
        remedy: str = SAME_EVERYWHERE,
        piggyback: Any = None,
    ) -> Iterator[Call]:
        """Opens the next call, which must end with `Call.exchange`.

        If one rank raises inside, all do, and the next call starts afresh. The same happens if
        the ranks' `invariants` differ. A call that cannot fail halfway may send a `piggyback` with
        its arrival instead, and end with `Call.piggybacked`, which saves a trip.
        """
        self._check_open(name)
        self.calls += 1
        number, self.in_call = self.calls, True
        try:
            self.mailbox.check(number)
            invariants = {"the call": name, **(invariants or {})}
            direct = piggyback is not None and len(self.ranks) <= DIRECT_EXCHANGE_RANKS
            checkers = self.ranks if direct else self.ranks[:1]
            note = {"kind": "arrival", "call": number, "invariants": invariants, "item": piggyback}
            arrivals = {peer: note for peer in checkers if peer != self.rank}
            stamp = Stamp(self.generation, number)
            call = Call(self, stamp, digest_of(invariants), piggyback, arrivals)
            if piggyback is None:
                call.send_arrivals()
            if self.rank in checkers and (
                disagreement := self.consistency.begin(number, invariants, remedy)
            ):
                self.broadcast_error(disagreement, number)
            yield call
        except BaseException as error:
            ends_job = isinstance(error, PeerLostError) or not isinstance(error, Exception)
            self.broadcast_error(error, None if ends_job else number)
            raise
        finally:
            self.in_call = False
            self.mailbox.end(number)

    def barrier(self, name: str) -> None:
        """A call in which the ranks only wait for each other."""
        with self.call(name) as call:
            call.exchange()

    def check(self) -> None:
        """Raises if the job has failed. It is for the time between calls."""
        self.mailbox.check(self.calls + 1)

    def announce(self, tag: str, item: Any) -> None:
        """Tells all other ranks about the next call, before any of them has to make it."""
        self._check_open(tag)
        self.send_item(self.ranks, self.calls + 1, tag, item)

    def await_announcement(self, peer: int, tag: str, may_leave: bool = False) -> Any:
        """What `peer` announces under `tag`. With `may_leave`, None if it has left instead."""
        self._check_open(tag)
        try:
            return self.mailbox.take(self.calls + 1, peer, tag, early=True)
        except PeerLostError as error:
            if may_leave and self.mailbox.has_left(peer):
                return None
            self.broadcast_error(error)
            raise

    def _check_open(self, name: str) -> None:
        if self.closed:
            raise LoftError(f"This rank has closed LoftNN, so {name} is no longer possible.")
