"""A rank's connections to the others of its group, which deliver all they get to one mailbox."""

import contextlib
import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from loftnn import accelerator
from loftnn.comm.consistency import ConsistencyCheck
from loftnn.comm.mailbox import LEFT, Mailbox
from loftnn.comm.recorder import Recorder
from loftnn.comm.rendezvous import Group
from loftnn.errors import InexactWarning, LoftError, PeerLostError
from loftnn.net.link import BACKGROUND, MTU_ADVICE, Link, Stamp
from loftnn.net.node import Node
from loftnn.net.packing import Layout, open_message
from loftnn.net.peer import Event, Note, Peer

ARRIVAL = "its arrival at this call"
SUMMARY = "summary"
_FIRST_NOTICE_SECONDS, _NOTICE_SECONDS, _RELAY_SECONDS = 4.0, 60.0, 5.0

log = logging.getLogger("loftnn")


class Connections:
    """Every rank of a group makes one. It numbers them from 0, and `peers` tells who is who.

    Notes travel on a channel of the node, which a rank that is alone does not need. Tensors travel
    on a link for each pair, through pinned memory if the device is a GPU.
    """

    def __init__(
        self,
        node: Node | None,
        group: Group,
        rank: int,
        timeout_seconds: float,
        device: torch.device,
        host: str = "127.0.0.1",
    ) -> None:
        self.rank, self.peers, self.device, self.hosts = rank, group.peers, device, [host]
        self.global_ranks, self.ranks = [p.global_rank for p in self.peers], range(len(self.peers))
        self.mailbox = Mailbox(self.rank, timeout_seconds, self.global_ranks)
        self.consistency = ConsistencyCheck(self.global_ranks[rank])
        self.generation = 0  # counts the plans; a message of an earlier one is dropped
        self.slow_peers: Collection[int] = ()  # to which exact coding pays
        self.recorder: Recorder | None = None
        self.calls = 0  # so far
        self.in_call = self.closed = False
        # For messages outside any call. It gets their sender, and runs on a link's thread.
        self.on_background: Callable[[int, Tensor], None] = lambda *_: None
        self._node, self.name = node if self.peers[1:] else None, group.name
        self._host, self._timeout_seconds, self.recovers = host, timeout_seconds, False
        # With recovery: the items of the last exchanges, and the ranks that have passed theirs on.
        self._summaries, self._relayed = deque[Any](maxlen=2 * len(self.peers)), {rank}
        self._lock = threading.RLock()
        self._links: dict[int, Link] = {}
        self._missed: set[int] = set()
        if self._node:
            self._node.open(self.name, self, timeout_seconds, self._read_activity)
            # The lowest rank is in touch with all, so it sees any loss and tells the rest.
            for peer in self.peers[:1] if rank else self.peers[1:]:
                self._node.meet(self.name, *peer)

    def send_note(self, peer: int, note: Note) -> None:
        assert self._node is not None
        self._node.send(self.name, self.global_ranks[peer], note, self.peers[peer].incarnation)

    def send_item(self, peers: Iterable[int], call: int, tag: str, item: Any) -> None:
        """Puts a JSON value into the mailbox of each of `peers` but this rank, for that call."""
        for peer in peers:
            if peer != self.rank:
                self.send_note(peer, {"kind": "item", "call": call, "tag": tag, "item": item})

    def broadcast_error(self, error: BaseException, call: int | None = None) -> None:
        """Makes all ranks raise: in the call with that number, or else from now on."""
        who = f"Rank {self.global_ranks[self.rank]}"
        if isinstance(error, (LoftError, InexactWarning)):
            kind, text = type(error).__name__, str(error)
        elif isinstance(error, KeyboardInterrupt):
            kind, text = "PeerLostError", f"{who} was interrupted (Ctrl-C)."
        else:
            kind, text = "RankFailedError", f"{who} failed with {type(error).__name__}: {error}"
        self._fail(call, "PeerLostError" if call is None else kind, text)

    def link(self, peer: int) -> Link:
        """The link to `peer`, which connects in the background when first asked for."""
        with self._lock:
            if peer not in self._links:
                if self.closed:
                    raise LoftError("This rank has closed LoftNN.")
                assert self._node is not None
                self._links[peer] = Link(
                    self._node,
                    self.name,
                    self.peers[peer],
                    self._host,
                    self._timeout_seconds,
                    self.device,
                    on_message=functools.partial(self._on_message, peer),
                    on_progress=self._on_receipt,
                    on_broken=functools.partial(self._fail, None, "PeerLostError"),
                )
            return self._links[peer]

    def await_receipts(self, call: int, peer: int, most_bytes: int = 0) -> None:
        """Waits until at most that much is still on its way to `peer`, unless the call fails."""
        link = self.link(peer)
        self.mailbox.wait(call, peer, "a receipt", lambda: link.unacknowledged_bytes <= most_bytes)

    def take_delivery_seconds(self) -> dict[int, float]:
        """For each peer, the shortest time from a send to its receipt since this was last asked."""
        with self._lock:
            return {peer: link.take_delivery_seconds() for peer, link in self._links.items()}

    def take_summary(self, call: int, sender: int, tag: str) -> Any:
        """That rank's item of an exchange. Under recovery, another may pass on a lost rank's.

        So if one survivor has finished a step, the others can, and none has to repeat it.
        """
        try:
            return self.mailbox.take(call, sender, tag)
        except PeerLostError:
            deadline, peers = (
                time.monotonic() + _RELAY_SECONDS,
                self._node.peers if self._node else {},
            )
            while self.recovers and self.mailbox.job_failed and time.monotonic() < deadline:
                silent = (
                    self.global_ranks[rank] for rank in self.ranks if rank not in self._relayed
                )
                is_over = not any(rank in peers and peers[rank].in_contact for rank in silent)
                if self.mailbox.has(call, sender, tag):
                    return self.mailbox.take(call, sender, tag)
                if is_over:
                    break
                time.sleep(0.005)
            raise

    def close(self) -> None:
        """Delivers what is under way, and leaves. Peers that still need this rank are told so."""
        with self._lock:
            if self.closed:
                return
            self.closed = True
        for link in list(self._links.values()):
            link.acknowledge()
        for peer in list(self._links):  # a call with a piggyback can end before its messages arrive
            with contextlib.suppress(LoftError):
                self.await_receipts(self.calls + 1, peer)
        if self._node:
            self._node.leave(self.name, patient=not self.mailbox.job_failed)
        self.mailbox.fail(None, "LoftError", "This rank has closed LoftNN.")
        for link in self._links.values():
            link.close()

    def _fail(self, call: int | None, kind: str, text: str) -> None:
        if self.mailbox.fail(call, kind, text) and self._node:
            self._node.flood(
                self.name,
                {
                    "kind": "failure",
                    "call": call,
                    "error": kind,
                    "text": text,
                    "summaries": list(self._summaries) * (call is None),
                },
            )

    def _read_activity(self) -> int:
        """The count for a heartbeat. A rank is working while it is in a call and does not wait.

        With recovery that takes a busy processor or a GPU, since the rest can go on without it.
        """
        may_rest = not self.recovers or accelerator.is_gpu(self.device)
        return self.mailbox.activity.read(self.in_call and not self.mailbox.waiting and may_rest)

    def _on_receipt(self) -> None:
        self.mailbox.activity.advance()
        self.mailbox.wake()

    def on_event(self, peer: Peer, event: Event) -> None:
        if peer.identity not in self.peers:
            return
        own, rank = self.global_ranks[self.rank], self.peers.index(peer.identity)
        if event is Event.BEAT:
            self.mailbox.activity.raise_to(peer.statuses.get(self.name, 0))
            if link := self._links.get(rank):
                link.on_heartbeat()
        elif event is Event.STALLED:
            self.mailbox.activity.advance()  # silence has its own deadline
            due = peer.quiet_seconds % _NOTICE_SECONDS == _FIRST_NOTICE_SECONDS
            if due and not self.mailbox.job_failed:
                self._missed.add(rank)
                text = "Rank %d waits for rank %d, which has been silent for %d s of at most %g."
                log.warning(text, own, peer.rank, peer.quiet_seconds, self._timeout_seconds)
        elif event is Event.BACK:
            if rank in self._missed:
                self._missed.remove(rank)
                log.warning("Rank %d hears rank %d again.", own, peer.rank)
            if self.rank < rank and (link := self._links.get(rank)):
                link.reconnect()
        elif event is Event.LEFT:
            self.mailbox.mark_gone(rank, LEFT)
        elif event is not Event.ARRIVED:
            self._fail(None, "PeerLostError", self._why_lost(own, peer, event))

    def _why_lost(self, own: int, peer: Peer, event: Event) -> str:
        other = f"Rank {peer.rank}"
        if event is Event.SILENT and not peer.stalled:
            return (
                f"{other} has taken no note from rank {own} for {self._timeout_seconds:g} s, "
                f"though its heartbeats pass. {MTU_ADVICE}"
            )
        if event is Event.SILENT:
            return (
                f"{other} has been silent to rank {own} for {self._timeout_seconds:g} s. "
                "Check that rank and its link, or raise TIMEOUT_SECONDS."
            )
        if peer.answered:
            return f"{other} died: its process was killed or crashed. See that rank's output."
        return f"{other} refused rank {own}. See that rank's output, and check the firewall."

    def on_note(self, peer: Peer, note: Note) -> None:
        try:
            if peer.identity in self.peers:
                self._act_on(self.peers.index(peer.identity), note)
        except Exception as error:  # on the reactor's thread, where nobody else would see it
            self.broadcast_error(error)

    def _act_on(self, peer: int, note: Note) -> None:
        kind, call = note["kind"], note.get("call", 0)
        if kind == "item":
            self.mailbox.put(call, peer, note["tag"], note["item"])
            if self.recovers and note["tag"].startswith(SUMMARY):
                self._summaries.append([call, peer, note["tag"], note["item"]])
        elif kind == "arrival":
            if error := self.consistency.compare(call, self.global_ranks[peer], note["invariants"]):
                self.broadcast_error(error, call)
            self.mailbox.put(call, peer, ARRIVAL, note["item"])
        elif kind == "failure":
            for summary in note["summaries"]:
                self.mailbox.put(*summary)
            self._relayed.update([peer] * (call is None))
            self._fail(call, note["error"], note["text"])
        else:
            with contextlib.suppress(LoftError):  # closed in the meantime
                self.link(peer).hear(note)

    def _on_message(self, peer: int, stamp: Stamp, message: Tensor) -> None:
        if stamp == BACKGROUND:
            return self.on_background(peer, message)
        head, body = open_message(message)
        if "note" in head:
            self._act_on(peer, head["note"])
        layout, paced = Layout(head["layout"]), "paced" in head
        if stamp.generation >= self.generation:
            item = (layout, body, head["digest"], time.perf_counter())
            self.mailbox.put(stamp.call, peer, head["tag"], item, until_taken=paced)
        if paced:
            self._links[peer].acknowledge()
