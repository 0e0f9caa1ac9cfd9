"""What a rank can do inside one call: send and receive tensors, and exchange JSON with all."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from loftnn import accelerator
from loftnn.comm.connections import ARRIVAL, SUMMARY, Connections
from loftnn.net.link import Stamp
from loftnn.net.outbox import WINDOW_BYTES
from loftnn.net.packing import Layout, new_message
from loftnn.net.peer import Note

# Up to here every rank tells every other, in one hop. Beyond, the lowest rank relays.
DIRECT_EXCHANGE_RANKS = 8
_POLL_SECONDS = 1e-4


class Call:
    """One rank's side of a call. A tag names one message from one rank to another in it.

    `arrivals` has the notes that tell other ranks that this one has made the call. Each travels
    with the first message to its rank, or else as soon as this rank waits for anything. `digest`
    stands for the call's invariants, and travels with every message.
    """

    def __init__(
        self,
        connections: Connections,
        stamp: Stamp,
        digest: int,
        piggyback: Any,
        arrivals: dict[int, Note],
    ) -> None:
        self.connections, self._stamp, self._mailbox = connections, stamp, connections.mailbox
        self.rank, self.ranks, self.device = connections.rank, connections.ranks, connections.device
        self._digest, self._piggyback, self._arrivals = digest, piggyback, arrivals
        self._exchanges = 0
        self.coded_peers = connections.slow_peers  # to which messages use exact coding

    def send_arrivals(self) -> None:
        for peer in list(self._arrivals):
            if note := self._arrivals.pop(peer, None):  # other threads may send meanwhile
                self.connections.send_note(peer, note)

    def check(self) -> None:
        """Raises if the call has failed on any rank."""
        self._mailbox.check(self._stamp.call)

    def count_as_work(self) -> None:
        """A rank that waits for something outside its group calls this, so the rest wait too."""
        self._mailbox.activity.advance()
        self.check()

    def send(self, peer: int, tag: str, values: Sequence[Any], paced: bool = False) -> None:
        """Copies tensors and JSON values into one message. It never waits, unless `paced`.

        A paced message waits for room in the link's window, and holds up the link until the peer
        has received it. So neither side piles them up, but the peer must receive them in order.
        """
        layout = Layout.of(values)
        if peer == self.rank:
            body = torch.empty(layout.size_bytes, dtype=torch.uint8, device=self.device)
            layout.fill(body, values)
            return self._mailbox.put(self._stamp.call, peer, tag, (layout, body, self._digest, 0.0))
        link = self.connections.link(peer)
        head: dict[str, Any] = {"tag": tag, "layout": layout.entries, "digest": self._digest}
        if paced:
            head["paced"] = True
            self.connections.await_receipts(self._stamp.call, peer, WINDOW_BYTES)
        if note := self._arrivals.pop(peer, None):
            head["note"] = note
        pinned = accelerator.is_gpu(self.device)
        message, body = new_message(head, layout.size_bytes, pinned)
        layout.fill(body, values, wait=False)
        item_bytes = layout.item_bytes if peer in self.coded_peers else 0
        recorder, now = self.connections.recorder, time.perf_counter()

        def record(size_bytes: int) -> None:
            if recorder:
                recorder.sent.append((peer, self._stamp.call, tag, size_bytes, now))

        link.send(self._stamp, message, item_bytes, accelerator.queued_work(self.device), record)

    def receive(self, peer: int, tag: str) -> list[Any]:
        """The values that `peer` sent under `tag`, with the tensors on this rank's device."""
        self.send_arrivals()
        layout, body, digest, arrived_at = self._mailbox.take(self._stamp.call, peer, tag)
        if digest != self._digest:  # to use it would raise an error that hides the cause
            self.wait_until(lambda: False, "the comparison of their arguments")
        if recorder := self.connections.recorder:
            recorder.received.append((peer, self._stamp.call, tag, arrived_at))
        values: list[Any] = layout.views(body.to(self.device, non_blocking=True))
        return values

    def has_arrived(self, peer: int, tag: str) -> bool:
        return self._mailbox.has(self._stamp.call, peer, tag)

    def wait_for_any(self, messages: Sequence[tuple[int, str]]) -> None:
        """Waits until one of those messages, each a peer and a tag, has arrived."""
        self.send_arrivals()
        self._mailbox.wait_for_any(self._stamp.call, messages)

    def wait_for(self, work: Any) -> None:
        """Waits for an operation of torch.distributed, unless the call fails first."""
        future = work.get_future()  # on a GPU it is done once the work is queued
        if not future.done():
            future.add_done_callback(lambda _: self._mailbox.wake())
            self.wait_until(future.done, "the backend's sum")
        while accelerator.is_gpu(self.device) and not work.is_completed():
            self.check()
            time.sleep(_POLL_SECONDS)
        work.wait()

    def wait_until(self, ready: Callable[[], bool], what: str) -> None:
        """Waits for `ready`, unless the call fails. Whoever makes it true must wake the mailbox."""
        self.send_arrivals()
        self._mailbox.wait(self._stamp.call, self.rank, what, ready)

    @functools.cached_property
    def piggybacked(self) -> list[Any]:
        """The value with which each rank made this call, by rank."""
        if len(self.ranks) > DIRECT_EXCHANGE_RANKS:
            return self.exchange(self._piggyback)
        self.send_arrivals()
        found = self._from_all(ARRIVAL, self._piggyback)
        self.check()
        return found

    def exchange(self, value: Any = None) -> list[Any]:
        """Every rank calls this with a JSON value, and gets those of all ranks, by rank."""
        self.send_arrivals()
        number, (lowest, *others) = self._stamp.call, self.ranks
        if self.rank == lowest and not self._exchanges:
            self._from_all(ARRIVAL, None)  # no rank may finish before the invariants are compared
        self.check()
        self._exchanges += 1
        tag = f"{SUMMARY} {self._exchanges}"
        if len(others) < DIRECT_EXCHANGE_RANKS:
            self.connections.send_item(self.ranks, number, tag, value)
            return self._from_all(tag, value)
        if self.rank != lowest:
            self.connections.send_item([lowest], number, tag, value)
            return list(self.connections.take_summary(number, lowest, tag))
        self.connections.send_item(others, number, tag, values := self._from_all(tag, value))
        return values

    def _from_all(self, tag: str, own: Any) -> list[Any]:
        take = self._mailbox.take if tag == ARRIVAL else self.connections.take_summary
        return [own if r == self.rank else take(self._stamp.call, r, tag) for r in self.ranks]
