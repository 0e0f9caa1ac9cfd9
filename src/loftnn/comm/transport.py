"""The one way in which ranks talk: numbered calls that succeed or fail on all ranks together."""

import contextlib
import functools
import json
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from loftnn.comm.agreement import Claims, Referee
from loftnn.comm.control import Control, Note, listen
from loftnn.comm.lane import GroupBuilder, Lane
from loftnn.comm.link import Link, PairStore, Stamp
from loftnn.comm.mailbox import LEFT, Mailbox
from loftnn.comm.packing import Layout, new_message, open_message
from loftnn.comm.recorder import Recorder
from loftnn.comm.rendezvous import Meeting
from loftnn.errors import InputError, LoftError, PeerLostError

PROTOCOL = 1
# Up to here every rank tells every other, in one hop. Beyond, the lowest rank relays.
_DIRECT_EXCHANGE_RANKS = 8
_ARRIVAL = "its arrival at this call"


class Transport:
    """Connects this rank to the others. Every rank builds one, in the same meeting.

    Between two ranks that were both given `lanes`, tensors travel through the groups that it
    builds. All others travel on Gloo, through pinned memory if `device` is a GPU.
    """

    def __init__(
        self, meeting: Meeting, host: str, device: torch.device, lanes: GroupBuilder | None = None
    ) -> None:
        self.rank, self.ranks, self.device = meeting.rank, range(meeting.size), device
        self.generation, self.hosts = 0, [host]
        self.labels = meeting.labels
        self.recorder: Recorder | None = None
        self.mailbox = Mailbox(self.rank, meeting.timeout_seconds, meeting.labels)
        self._host, self._timeout_seconds = host, meeting.timeout_seconds
        self._build_lane = lanes
        self._step = 0
        self._referee = Referee(self.labels[self.rank])
        self._lock = threading.RLock()
        self._links: dict[int, Link] = {}
        self._lanes: dict[int, tuple[Lane, PairStore]] = {}
        self._lane_ranks: set[int] = set()
        self._closed = False
        self._control: Control | None = None
        if meeting.size > 1:
            self._connect(meeting)

    def _connect(self, meeting: Meeting) -> None:
        listener = listen(self._host)
        try:
            card = {
                "protocol": PROTOCOL,
                "port": listener.getsockname()[1],
                "host": self._host,
                "lanes": self._build_lane is not None,
                "token": secrets.token_hex(16),
            }
            cards = [json.loads(text) for text in meeting.exchange("card", json.dumps(card))]
            if any(other["protocol"] != PROTOCOL for other in cards):
                raise InputError("The ranks run different versions of LoftNN. Install one on all.")
        except BaseException:
            listener.close()
            raise
        self.hosts = [other["host"] for other in cards]
        if card["lanes"]:
            self._lane_ranks = {rank for rank, other in enumerate(cards) if other["lanes"]}
        self._control = Control(
            self.rank,
            listener,
            [(other["host"], other["port"]) for other in cards],
            cards[0]["token"],
            self._timeout_seconds,
            self._on_note,
            self._on_end,
            lambda peer, why: self.mailbox.mark_gone(peer, f"could not be reached ({why})"),
        )
        self._control.start()
        # This connects every rank to the lowest, which so sees any death and tells the rest.
        with self.call("connecting") as call:
            call.exchange()

    @contextlib.contextmanager
    def call(
        self, name: str, claims: Claims | None = None, remedy: str = "", offer: Any = None
    ) -> Iterator["Call"]:
        """Every rank makes the same calls in the same order, and ends each with an exchange.

        If one rank raises inside, all do, and the next call starts afresh. The same happens if
        the ranks' `claims` differ. A call that cannot fail halfway may make an `offer` instead,
        and end with `offers`, which saves a trip.
        """
        self._check_open(name)
        self._step += 1
        step = self._step
        try:
            self.mailbox.check(step)
            claims = {"the call": name, **(claims or {})}
            direct = offer is not None and len(self.ranks) <= _DIRECT_EXCHANGE_RANKS
            referees = self.ranks if direct else self.ranks[:1]
            for peer in referees:
                if peer != self.rank:
                    self.tell(
                        peer, {"kind": "claims", "step": step, "claims": claims, "item": offer}
                    )
            if self.rank in referees and (
                disagreement := self._referee.begin(step, claims, remedy)
            ):
                self._fail(step, "InputError", disagreement)
            yield Call(self, Stamp(self.generation, step), offer)
        except BaseException as error:
            ends_job = isinstance(error, PeerLostError) or not isinstance(error, Exception)
            self.report(error, None if ends_job else step)
            raise
        finally:
            self.mailbox.end(step)

    def report(self, error: BaseException, step: int | None = None) -> None:
        """Makes the other ranks raise: in one step, or for good."""
        if isinstance(error, LoftError):
            kind, text = type(error).__name__, str(error)
        elif isinstance(error, KeyboardInterrupt):
            kind, text = "PeerLostError", f"Rank {self.labels[self.rank]} was interrupted (Ctrl-C)."
        else:
            kind = "RankFailedError"
            text = f"Rank {self.labels[self.rank]} failed with {type(error).__name__}: {error}"
        self._fail(step, "PeerLostError" if step is None else kind, text)

    def close(self) -> None:
        """Leaves without a fault. Peers that still need this rank learn that it left."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        for peer in list(self._links):  # a call with an offer can end before its messages arrive
            with contextlib.suppress(LoftError):
                Call(self, Stamp(self.generation, self._step + 1), None).drain(peer)
        if self._control is not None:
            self._control.close()
        self.mailbox.fail(None, "LoftError", "This rank has closed LoftNN.")
        for link in self._links.values():
            link.close()
        for lane, store in self._lanes.values():
            store.close()
            lane.close()

    def tell(self, peer: int, note: Note) -> None:
        assert self._control is not None
        self._control.send(peer, note)

    def announce(self, tag: str, item: Any) -> None:
        """Tells all other ranks about the next call, before any of them has to make it."""
        self._check_open(tag)
        for peer in self.ranks:
            if peer != self.rank:
                self.tell(peer, {"kind": "item", "step": self._step + 1, "tag": tag, "item": item})

    def announced(self, peer: int, tag: str, may_leave: bool = False) -> Any:
        """With `may_leave`, None if the peer has left instead."""
        self._check_open(tag)
        try:
            return self.mailbox.take(self._step + 1, peer, tag)
        except PeerLostError as error:
            if may_leave and self.mailbox.has_left(peer):
                return None
            self.report(error)
            raise

    def _check_open(self, name: str) -> None:
        if self._closed:
            raise LoftError(f"This rank has closed LoftNN, so {name} is no longer possible.")

    def link(self, peer: int) -> Link:
        """The link to `peer`, which connects in the background when first asked for."""
        with self._lock:
            if peer not in self._links:
                if self._closed:
                    raise LoftError("This rank has closed LoftNN.")
                self._links[peer] = Link(
                    side=int(self.rank > peer),
                    host=self._host,
                    timeout_seconds=self._timeout_seconds,
                    pinned=self.device.type == "cuda",
                    tell=lambda note: self.tell(peer, {"kind": "link", **note}),
                    on_message=functools.partial(self._on_message, peer),
                    on_acknowledged=self.mailbox.wake,
                    on_broken=lambda why: self.mailbox.mark_gone(peer, f"lost its link ({why})"),
                )
            return self._links[peer]

    def take_delivery_seconds(self) -> dict[int, float]:
        """For each peer, the shortest time from a send to its receipt since the last call."""
        with self._lock:
            return {peer: link.take_delivery_seconds() for peer, link in self._links.items()}

    def lane(self, peer: int) -> Lane | None:
        return self._lane_and_store(peer)[0] if peer in self._lane_ranks else None

    def _lane_and_store(self, peer: int) -> tuple[Lane, PairStore]:
        def tell(key: str, value: str) -> None:
            self.tell(peer, {"kind": "lane", "key": key, "value": value})

        assert self._build_lane is not None
        with self._lock:
            if peer not in self._lanes:
                store = PairStore(tell, self._timeout_seconds)
                lane = Lane(self._build_lane, store, int(self.rank > peer), self.device)
                self._lanes[peer] = lane, store
            return self._lanes[peer]

    def after_lane(self, transfer: "Future[Tensor]") -> None:
        if error := transfer.exception():
            self.report(error)
        self.mailbox.wake()

    def _fail(self, step: int | None, kind: str, text: str) -> None:
        if self.mailbox.fail(step, kind, text) and self._control is not None:
            self._control.flood({"kind": "failure", "step": step, "error": kind, "text": text})

    def _on_end(self, peer: int, clean: bool) -> None:
        if clean:
            self.mailbox.mark_gone(peer, LEFT)
        else:
            label = self.labels[peer]
            text = f"Rank {label} died: its process was killed or crashed. See that rank's output."
            self._fail(None, "PeerLostError", text)

    def _on_note(self, peer: int, note: Note) -> None:
        try:
            self._act_on(peer, note)
        except Exception as error:  # on the control thread, where nobody else would see it
            self.report(error)

    def _act_on(self, peer: int, note: Note) -> None:
        kind = note["kind"]
        if kind == "item":
            self.mailbox.put(note["step"], peer, note["tag"], note["item"])
        elif kind == "claims":
            if disagreement := self._referee.hear(note["step"], self.labels[peer], note["claims"]):
                self._fail(note["step"], "InputError", disagreement)
            self.mailbox.put(note["step"], peer, _ARRIVAL, note["item"])
        elif kind == "failure":
            self._fail(note["step"], note["error"], note["text"])
        elif kind == "lane":
            self._lane_and_store(peer)[1].hear(note["key"], note["value"])
        else:
            with contextlib.suppress(LoftError):  # closed in the meantime
                self.link(peer).hear(note)

    def _on_message(self, peer: int, stamp: Stamp, message: Tensor) -> None:
        head, body = open_message(message)
        layout = Layout(head["layout"])
        arriving: Tensor | Future[Tensor] = body
        if layout.size_bytes and (lane := self.lane(peer)):
            arriving = lane.receive(layout.size_bytes)
            arriving.add_done_callback(self.after_lane)
        if stamp.generation >= self.generation:
            self.mailbox.put(stamp.step, peer, head["tag"], (layout, arriving, time.perf_counter()))


class Call:
    """What a rank can do inside one call. A tag names one message from one rank to another."""

    def __init__(self, transport: Transport, stamp: Stamp, offer: Any) -> None:
        self._offer = offer
        self.transport, self.rank, self._stamp = transport, transport.rank, stamp
        self._mailbox = transport.mailbox
        self._exchanges = 0

    def check(self) -> None:
        """Raises if the call has failed on any rank."""
        self._mailbox.check(self._stamp.step)

    def send(self, peer: int, tag: str, values: Sequence[Any]) -> None:
        """Copies tensors and JSON values into one message. Never waits for the peer."""
        layout, device = Layout.of(values), self.transport.device
        lane = self.transport.lane(peer) if layout.size_bytes else None
        head = {"tag": tag, "layout": layout.entries}
        message, body = new_message(head, 0 if lane else layout.size_bytes, device.type == "cuda")
        if lane:
            body = torch.empty(layout.size_bytes, dtype=torch.uint8, device=device)
        layout.fill(body, values)
        if recorder := self.transport.recorder:
            size = len(message) + (len(body) if lane else 0)
            recorder.sent.append((peer, self._stamp.step, tag, size, time.perf_counter()))
        self.transport.link(peer).send(self._stamp, message)
        if lane:
            lane.send(body).add_done_callback(self.transport.after_lane)

    def receive(self, peer: int, tag: str) -> list[Any]:
        """The values that `peer` sent under `tag`, with the tensors on this rank's device."""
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
            self._mailbox.wait(self._stamp.step, self.rank, "the backend's sum", future.done)
        work.wait()

    def drain(self, peer: int, most_bytes: int = 0) -> None:
        """Waits until at most that much is still on its way to `peer`."""
        link = self.transport.link(peer)
        self._mailbox.wait(
            self._stamp.step, peer, "a receipt", lambda: link.unacknowledged_bytes <= most_bytes
        )

    @functools.cached_property
    def offers(self) -> list[Any]:
        """What each rank offered when it made this call."""
        ranks, step = self.transport.ranks, self._stamp.step
        if len(ranks) > _DIRECT_EXCHANGE_RANKS:
            return self.exchange(self._offer)
        found = [
            self._offer if r == self.rank else self._mailbox.take(step, r, _ARRIVAL) for r in ranks
        ]
        self.check()
        return found

    def exchange(self, value: Any = None) -> list[Any]:
        """Every rank calls this with a JSON value, and gets those of all ranks, by rank."""
        step, (lowest, *others) = self._stamp.step, self.transport.ranks
        if self.rank == lowest and not self._exchanges:
            for peer in others:  # so that no rank finishes before the claims are compared
                self._mailbox.take(step, peer, _ARRIVAL)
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

        if len(others) < _DIRECT_EXCHANGE_RANKS:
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
