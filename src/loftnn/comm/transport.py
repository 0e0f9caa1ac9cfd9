"""The one way in which ranks talk: numbered calls that succeed or fail on all ranks together."""

import contextlib
import functools
import json
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from loftnn.comm.call import ARRIVAL, DIRECT_EXCHANGE_RANKS, Call
from loftnn.comm.consistency import ConsistencyCheck, Invariants
from loftnn.comm.mailbox import LEFT, Mailbox
from loftnn.comm.recorder import Recorder
from loftnn.errors import InputError, LoftError, PeerLostError
from loftnn.net.control import Control, Event, Peer
from loftnn.net.link import BACKGROUND, Link, PairStore, Stamp
from loftnn.net.nccl_channel import GroupBuilder, NcclChannel
from loftnn.net.packing import Layout, open_message
from loftnn.net.rendezvous import Rendezvous
from loftnn.net.wire import Note, listen

PROTOCOL = 1
_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS = 4.0, 60.0

log = logging.getLogger("loftnn")


class Transport:
    """Connects this rank to the others. Every rank builds one, in the same meeting.

    Between two ranks that were both given `lanes`, tensors travel through the groups that it
    builds. All others travel on Gloo, through pinned memory if `device` is a GPU.
    """

    def __init__(
        self,
        meeting: Rendezvous,
        host: str,
        device: torch.device,
        lanes: GroupBuilder | None = None,
    ) -> None:
        self.rank, self.ranks, self.device = meeting.rank, range(meeting.size), device
        self.generation, self.hosts = 0, [host]
        self.global_ranks = meeting.global_ranks
        self.recorder: Recorder | None = None
        self.mailbox = Mailbox(self.rank, meeting.timeout_seconds, meeting.global_ranks)
        self._host, self._timeout_seconds = host, meeting.timeout_seconds
        self._build_lane = lanes
        self._step = 0
        self._referee = ConsistencyCheck(self.global_ranks[self.rank])
        self._lock = threading.RLock()
        self._links: dict[int, Link] = {}
        self._lanes: dict[int, tuple[NcclChannel, PairStore]] = {}
        self._lane_ranks: set[int] = set()
        self._closed = self._in_call = False
        self._missed: set[int] = set()
        self._control: Control | None = None
        # For messages outside any call. It gets their sender, and runs on a link's thread.
        self.on_background: Callable[[int, Tensor], None] = lambda *_: None
        if meeting.size > 1:
            try:
                self._connect(meeting)
            except BaseException:
                self.close()
                raise

    def _connect(self, meeting: Rendezvous) -> None:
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
            cards[0]["token"],
            self._timeout_seconds,
            address_of=lambda rank, _: (cards[rank]["host"], cards[rank]["port"]),
            on_note=self._on_note,
            on_event=self._on_event,
            status=lambda: self.mailbox.activity.take(self._in_call and not self.mailbox.waiting),
        )
        self._control.start()
        # The lowest rank is in touch with all, so it sees any loss and tells the rest.
        for peer in self.ranks[1:] if self.rank == 0 else ():
            self._control.meet(peer)
        with self.call("connecting") as call:
            call.exchange()

    @contextlib.contextmanager
    def call(
        self, name: str, invariants: Invariants | None = None, remedy: str = "", offer: Any = None
    ) -> Iterator[Call]:
        """Every rank makes the same calls in the same order, and ends each with an exchange.

        If one rank raises inside, all do, and the next call starts afresh. The same happens if
        the ranks' `invariants` differ. A call that cannot fail halfway may make an `offer` instead,
        and end with `offers`, which saves a trip.
        """
        self._check_open(name)
        self._step += 1
        step, self._in_call = self._step, True
        try:
            self.mailbox.check(step)
            invariants = {"the call": name, **(invariants or {})}
            direct = offer is not None and len(self.ranks) <= DIRECT_EXCHANGE_RANKS
            referees = self.ranks if direct else self.ranks[:1]
            note = {"kind": "claims", "step": step, "claims": invariants, "item": offer}
            untold = {peer: note for peer in referees if peer != self.rank}
            call = Call(self, Stamp(self.generation, step), offer, untold)
            if offer is None:
                call.tell_the_rest()
            if self.rank in referees and (
                disagreement := self._referee.begin(step, invariants, remedy)
            ):
                self.report(disagreement, step)
            yield call
        except BaseException as error:
            ends_job = isinstance(error, PeerLostError) or not isinstance(error, Exception)
            self.report(error, None if ends_job else step)
            raise
        finally:
            self._in_call = False
            self.mailbox.end(step)

    def check(self) -> None:
        """Between calls: raises if the job has failed."""
        self.mailbox.check(self._step + 1)

    def report(self, error: BaseException, step: int | None = None) -> None:
        """Makes the other ranks raise: in one step, or for good."""
        if isinstance(error, LoftError):
            kind, text = type(error).__name__, str(error)
        elif isinstance(error, KeyboardInterrupt):
            kind, text = (
                "PeerLostError",
                f"Rank {self.global_ranks[self.rank]} was interrupted (Ctrl-C).",
            )
        else:
            kind = "RankFailedError"
            text = (
                f"Rank {self.global_ranks[self.rank]} failed with {type(error).__name__}: {error}"
            )
        self._fail(step, "PeerLostError" if step is None else kind, text)

    def close(self) -> None:
        """Leaves without a fault. Peers that still need this rank learn that it left."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        for link in list(self._links.values()):
            link.acknowledge()
        for peer in list(self._links):  # a call with an offer can end before its messages arrive
            with contextlib.suppress(LoftError):
                Call(self, Stamp(self.generation, self._step + 1), None, {}).drain(peer)
        if self._control is not None:
            self._control.close(patient=self.mailbox.is_sound)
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
                    on_progress=self._on_progress,
                    on_broken=lambda why: self.mailbox.mark_gone(peer, f"lost its link ({why})"),
                )
            return self._links[peer]

    def take_delivery_seconds(self) -> dict[int, float]:
        """For each peer, the shortest time from a send to its receipt since the last call."""
        with self._lock:
            return {peer: link.take_delivery_seconds() for peer, link in self._links.items()}

    def lane(self, peer: int) -> NcclChannel | None:
        return self._lane_and_store(peer)[0] if peer in self._lane_ranks else None

    def _lane_and_store(self, peer: int) -> tuple[NcclChannel, PairStore]:
        def tell(key: str, value: str) -> None:
            self.tell(peer, {"kind": "lane", "key": key, "value": value})

        assert self._build_lane is not None
        with self._lock:
            if peer not in self._lanes:
                store = PairStore(tell, self._timeout_seconds)
                lane = NcclChannel(self._build_lane, store, int(self.rank > peer), self.device)
                self._lanes[peer] = lane, store
            return self._lanes[peer]

    def after_lane(self, transfer: "Future[Tensor]") -> None:
        if error := transfer.exception():
            self.report(error)
        self.mailbox.wake()

    def _fail(self, step: int | None, kind: str, text: str) -> None:
        if self.mailbox.fail(step, kind, text) and self._control is not None:
            self._control.flood({"kind": "failure", "step": step, "error": kind, "text": text})

    def _on_progress(self) -> None:
        self.mailbox.activity.move()
        self.mailbox.wake()

    def _on_event(self, peer: Peer, event: Event) -> None:
        own, other = self.global_ranks[self.rank], self.global_ranks[peer.rank]
        if event is Event.BEAT:
            self.mailbox.activity.hear(peer.status)
            if link := self._links.get(peer.rank):
                link.acknowledge()
        elif event is Event.STALLED:
            self.mailbox.activity.move()  # silence has its own deadline
            due = peer.quiet_seconds % _NOTICE_SECONDS == _FIRST_NOTICE_SECONDS
            if due and self.mailbox.is_sound:
                self._missed.add(peer.rank)
                text = "Rank %d waits for rank %d, which has been silent for %d s of at most %g."
                log.warning(text, own, other, peer.quiet_seconds, self._timeout_seconds)
        elif event is Event.BACK:
            if peer.rank in self._missed:
                self._missed.remove(peer.rank)
                log.warning("Rank %d hears rank %d again.", own, other)
            if self.rank < peer.rank and (link := self._links.get(peer.rank)):
                link.reconnect()
        elif event is Event.LEFT:
            self.mailbox.mark_gone(peer.rank, LEFT)
        elif event is not Event.ARRIVED:
            self._fail(None, "PeerLostError", self._why_lost(own, other, peer, event))

    def _why_lost(self, own: int, other: int, peer: Peer, event: Event) -> str:
        if event is Event.SILENT:
            return (
                f"Rank {other} has been silent to rank {own} for {self._timeout_seconds:g} s. "
                "Check that rank and its link, or raise TIMEOUT_SECONDS."
            )
        if peer.incarnation:
            return f"Rank {other} died: its process was killed or crashed. See that rank's output."
        return (
            f"Rank {other} refused rank {own} at {peer.address[0]}:{peer.address[1]}. See that "
            "rank's output, and check the firewall."
        )

    def _on_note(self, peer: Peer, note: Note) -> None:
        try:
            self._act_on(peer.rank, note)
        except Exception as error:  # on the control thread, where nobody else would see it
            self.report(error)

    def _act_on(self, peer: int, note: Note) -> None:
        kind = note["kind"]
        if kind == "item":
            self.mailbox.put(note["step"], peer, note["tag"], note["item"])
        elif kind == "claims":
            if disagreement := self._referee.hear(
                note["step"], self.global_ranks[peer], note["claims"]
            ):
                self.report(disagreement, note["step"])
            self.mailbox.put(note["step"], peer, ARRIVAL, note["item"])
        elif kind == "failure":
            self._fail(note["step"], note["error"], note["text"])
        elif kind == "lane":
            self._lane_and_store(peer)[1].hear(note["key"], note["value"])
        else:
            with contextlib.suppress(LoftError):  # closed in the meantime
                self.link(peer).hear(note)

    def _on_message(self, peer: int, stamp: Stamp, message: Tensor) -> None:
        if stamp == BACKGROUND:
            return self.on_background(peer, message)
        head, body = open_message(message)
        if "note" in head:
            self._act_on(peer, head["note"])
        layout = Layout(head["layout"])
        arriving: Tensor | Future[Tensor] = body
        if layout.size_bytes and (lane := self.lane(peer)):
            arriving = lane.receive(layout.size_bytes)
            arriving.add_done_callback(self.after_lane)
        if stamp.generation >= self.generation:
            self.mailbox.put(stamp.step, peer, head["tag"], (layout, arriving, time.perf_counter()))
