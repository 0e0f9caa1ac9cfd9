"""What a rank can do inside one call of the transport."""

import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import torch

from loftnn.net.link import Stamp
from loftnn.net.packing import Layout, new_message
from loftnn.net.wire import Note

if TYPE_CHECKING:
    from loftnn.comm.transport import Transport

# Up to here every rank tells every other, in one hop. Beyond, the lowest rank relays.
DIRECT_EXCHANGE_RANKS = 8
ARRIVAL = "its arrival at this call"


class Call:
    """A tag names one message from one rank to another.

    A note in `untold` travels with the first message to its rank, or else when this rank waits.
    """

    def __init__(
        self, transport: "Transport", stamp: Stamp, offer: Any, untold: dict[int, Note]
    ) -> None:
        self._offer, self._untold = offer, untold
        self.transport, self.rank, self._stamp = transport, transport.rank, stamp
        self._mailbox = transport.mailbox
        self._exchanges = 0

    def tell_the_rest(self) -> None:
        for peer in list(self._untold):
            if note := self._untold.pop(peer, None):  # other threads may send meanwhile
                self.transport.tell(peer, note)

    def check(self) -> None:
        """Raises if the call has failed on any rank."""
        self._mailbox.check(self._stamp.step)

    def send(self, peer: int, tag: str, values: Sequence[Any]) -> None:
        """Copies tensors and JSON values into one message. Never waits for the peer."""
        layout, device = Layout.of(values), self.transport.device
        lane = self.transport.lane(peer) if layout.size_bytes else None
        head: dict[str, Any] = {"tag": tag, "layout": layout.entries}
        if note := self._untold.pop(peer, None):
            head["note"] = note
        message, body = new_message(head, 0 if lane else layout.size_bytes, device.type == "cuda")
        if lane:
            body = torch.empty(layout.size_bytes, dtype=torch.uint8, device=device)
        layout.fill(body, values)
        if recorder := self.transport.recorder:
            size = len(message) + (len(body) if lane else 0)
            recorder.sent.append((peer, self._stamp.step, tag, size, time.perf_counter()))
        link = self.transport.link(peer)
        if not lane:
            return link.send(self._stamp, message)
        with lane.order:
            link.send(self._stamp, message)
            lane.send(body).add_done_callback(self.transport.after_lane)

    def receive(self, peer: int, tag: str) -> list[Any]:
        """The values that `peer` sent under `tag`, with the tensors on this rank's device."""
        self.tell_the_rest()
        layout, body, arrival = self._mailbox.take(self._stamp.step, peer, tag)
        if recorder := self.transport.recorder:
            recorder.received.append((peer, self._stamp.step, tag, arrival))
        if isinstance(body, Future):
            self._mailbox.wait(self._stamp.step, peer, tag, body.done)
            body = body.result()
            if body.is_cuda:  # another thread allocated it, on its own stream
                body.record_stream(torch.cuda.current_stream(body.device))
        values: list[Any] = layout.views(body.to(self.transport.device, non_blocking=True))
        return values

    def wait_for(self, work: Any) -> None:
        """For an operation of torch.distributed, unless the call fails first."""
        future = work.get_future()
        if not future.done():
            future.add_done_callback(lambda _: self._mailbox.wake())
            self.wait_until(future.done, "the backend's sum")
        work.wait()

    def wait_until(self, ready: Callable[[], bool], what: str) -> None:
        """Whoever makes `ready` true wakes the mailbox."""
        self.tell_the_rest()
        self._mailbox.wait(self._stamp.step, self.rank, what, ready)

    def drain(self, peer: int, most_bytes: int = 0) -> None:
        """Waits until at most that much is still on its way to `peer`."""
        link = self.transport.link(peer)
        self._mailbox.wait(
            self._stamp.step, peer, "a receipt", lambda: link.unacknowledged_bytes <= most_bytes
        )

    @functools.cached_property
    def offers(self) -> list[Any]:
        """What each rank offered when it made this call."""
        self.tell_the_rest()
        ranks, step = self.transport.ranks, self._stamp.step
        if len(ranks) > DIRECT_EXCHANGE_RANKS:
            return self.exchange(self._offer)
        found = [
            self._offer if r == self.rank else self._mailbox.take(step, r, ARRIVAL) for r in ranks
        ]
        self.check()
        return found

    def exchange(self, value: Any = None) -> list[Any]:
        """Every rank calls this with a JSON value, and gets those of all ranks, by rank."""
        self.tell_the_rest()
        step, (lowest, *others) = self._stamp.step, self.transport.ranks
        if self.rank == lowest and not self._exchanges:
            for peer in others:  # so that no rank finishes before the claims are compared
                self._mailbox.take(step, peer, ARRIVAL)
        self.check()
        self._exchanges += 1
        tag = f"summary {self._exchanges}"

        def post(peer: int, item: Any) -> None:
            self.transport.tell(peer, {"kind": "item", "step": step, "tag": tag, "item": item})

        def collect() -> list[Any]:
            return [
                value if peer == self.rank else self._mailbox.take(step, peer, tag)
                for peer in self.transport.ranks
            ]

        if len(others) < DIRECT_EXCHANGE_RANKS:
            for peer in self.transport.ranks:
                if peer != self.rank:
                    post(peer, value)
            return collect()
        if self.rank != lowest:
            post(lowest, value)
            return list(self._mailbox.take(step, lowest, tag))
        values = collect()
        for peer in others:
            post(peer, values)
        return values
