"""How the ranks of a job find each other: each asks the lowest, which answers when all have."""

import contextlib
import logging
import os
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from loftnn import errors
from loftnn.comm import torch_store
from loftnn.comm.addresses import address_towards, master_address, master_host, open_node
from loftnn.comm.lobby import hosted_lobby
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError, LoftError, PeerLostError
from loftnn.host import is_loopback
from loftnn.net.identity import PeerId
from loftnn.net.keys import Keys, job_token
from loftnn.net.node import Node
from loftnn.net.peer import Event, Note, Peer
from loftnn.units import format_ranks

Check = Callable[[], None]  # raises to end a wait
_Request = tuple[Peer, Note]

_CHANNEL = "rendezvous"
_POLL_SECONDS, _NOTICE_SECONDS = 0.1, 30.0
_MOST_REBUFFS, _MOST_REFUSALS = 4, 24

log = logging.getLogger("loftnn")


class Group(NamedTuple):
    """Processes that have met, by rank, each with the card that it has brought."""

    peers: list[PeerId]
    cards: list[Note]

    @property
    def name(self) -> str:
        return str(self.cards[0]["name"])


def new_card(**facts: Any) -> Note:
    """What a rank tells the others of its group, as JSON."""
    return {"name": secrets.token_hex(8), **facts}


class Rendezvous:
    """Has this process's node, which all its jobs share, and forms their groups.

    With `uses_store`, ranks find each other through torch's store.
    """

    def __init__(self, process: ProcessConfiguration, node: Node, uses_store: bool) -> None:
        self.process, self.node, self._uses_store = process, node, uses_store
        self._news = threading.Event()
        self._requests: dict[int, _Request] = {}
        self._answers: dict[str, Note] = {}  # by the request's name
        self._brief: Note | None = None
        self._briefed, self._names = {0}, Counter[str]()
        self.lobby = hosted_lobby(node)
        node.open(_CHANNEL, self, self._timeout_seconds)

    @property
    def _timeout_seconds(self) -> float:
        return self.process.timeout.total_seconds()

    def channel_name(self, purpose: str) -> str:
        """A name that is new here, and the same on all ranks."""
        self._names[purpose] += 1
        return f"{purpose} {self._names[purpose]}"

    def meet(self, ranks: Sequence[int], card: Note, check: Check = lambda: None) -> Group:
        """All of `ranks` call this. Until the last has come, any may end and start again."""
        request = {"kind": "request", "ranks": list(ranks), "card": card}
        if self.process.rank != ranks[0]:
            answer = self._ask(ranks[0], {**request, "of": self.process.world_size}, check)
            return Group([PeerId(*peer) for peer in answer["peers"]], answer["cards"])
        try:
            found = self._gather(list(ranks), check)
        except (LoftError, KeyboardInterrupt) as error:
            self._answer_all(self._asking_for(list(ranks)).values(), self._failure(error))
            raise
        peers = [self.node.identity, *(peer.identity for peer, _ in found)]
        group = Group(peers, [card, *(note["card"] for _, note in found)])
        self._answer_all(found, group._asdict())
        return group

    @contextlib.contextmanager
    def briefing(self, check: Check = lambda: None) -> Iterator[Note]:
        """On rank 0, surrounds what fills in the `brief`. If that fails, the others raise too."""
        self._publish_address()
        brief: Note = {}
        try:
            yield brief
        except BaseException as error:
            failure = self._failure(error)
            where = "On rank 0: " * isinstance(error, LoftError)
            self._post_brief({**failure, "text": where + failure["text"]})
            deadline = time.monotonic() + self._timeout_seconds * isinstance(error, Exception)
            while len(self._briefed) < self.process.world_size and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            raise
        self._post_brief({"brief": brief})

    def brief(self) -> Note:
        """What rank 0 tells each rank that asks, before the job or while it runs."""
        return dict(self._ask(0, {"kind": "brief"}, lambda: None)["brief"])

    def on_note(self, peer: Peer, note: Note) -> None:
        if note["kind"] == "answer":
            self._answers[note["name"]] = note
        elif note["kind"] == "withdrawal":
            self._requests.pop(peer.rank, None)
        else:
            self._requests[peer.rank] = peer, note
            self._answer_briefs()
        self._news.set()

    def on_event(self, peer: Peer, event: Event) -> None:
        if event in (Event.DIED, Event.LEFT) and self._requests.get(peer.rank, [0])[0] is peer:
            self._requests.pop(peer.rank, None)
        if event is Event.ARRIVED:
            self._news.set()

    def _post_brief(self, brief: Note) -> None:
        self._brief = brief
        self.node.reactor.soon(self._answer_briefs)

    def _answer_briefs(self) -> None:
        if self._brief is not None:
            asking = [found for found in list(self._requests.values()) if "of" not in found[1]]
            self._answer_all(asking, self._brief)
            self._briefed.update(peer.rank for peer, _ in asking)

    def _failure(self, error: BaseException) -> Note:
        who, kind = f"Rank {self.process.rank}", type(error).__name__
        if isinstance(error, LoftError):
            return {"error": kind, "text": str(error)}
        text = (
            f"failed with {kind}: {error}" if isinstance(error, Exception) else "was interrupted."
        )
        return {"error": "PeerLostError", "text": f"{who} {text}"}

    def _answer_all(self, requests: Iterable[_Request], answer: Note) -> None:
        for peer, request in requests:
            if "missing" not in answer and self._requests.get(peer.rank) == (peer, request):
                self._requests.pop(peer.rank, None)
            note = {"kind": "answer", "name": request["name"], **answer}
            self.node.send(_CHANNEL, peer.rank, note, peer.incarnation)

    def _asking_for(self, ranks: list[int]) -> dict[int, _Request]:
        def counts(note: Note) -> bool:
            return "of" in note and (
                note["ranks"] == ranks or note["of"] != self.process.world_size
            )

        found = dict(self._requests).items()
        return {r: x for r, x in found if r in ranks and x[0].in_contact and counts(x[1])}

    def _publish_address(self) -> bool:
        if not self._uses_store:
            return True
        own = address_towards(master := master_host())
        return torch_store.publish_address(
            self.process, (master if is_loopback(own) else own, self.node.reactor.port)
        )

    def _gather(self, ranks: list[int], check: Check) -> list[_Request]:
        own, told, came, is_published = self.process.rank, None, set[int](), False
        for seconds in self._waiting(check, ranks):
            is_published = is_published or self._publish_address()
            found = self._asking_for(ranks)
            for rank, (_, note) in found.items():
                if note["of"] != self.process.world_size:
                    raise InputError(
                        f"Rank {own} has a WORLD_SIZE of {self.process.world_size}, and rank "
                        f"{rank} has {note['of']}. Give every rank the same."
                    )
            if not (missing := [rank for rank in ranks[1:] if rank not in found]):
                break
            came |= found.keys()  # one that has given up a moment ago is not to blame
            missing = [rank for rank in missing if rank not in came] or missing
            if told != (told := list(found.values())):
                self._answer_all(found.values(), {"missing": missing})
            if self._uses_store:
                torch_store.look_up(self.process, own, missing)
            if seconds > self._timeout_seconds:
                raise self._absence(missing)
        return [found[rank] for rank in ranks[1:]]

    def _ask(self, hub: int, request: Note, check: Check) -> Note:
        name, node, asked, start = secrets.token_hex(8), self.node, None, 0.0
        try:
            for seconds in self._waiting(check, [hub]):
                answer, peer = self._answers.get(name, {"missing": [hub]}), node.peers.get(hub)
                if "error" in answer:
                    raise getattr(errors, answer["error"], LoftError)(answer["text"])
                if "missing" not in answer:
                    asked = None
                    return answer
                if peer and peer.in_contact and peer is asked:
                    start = seconds if request["kind"] == "brief" else start  # it reads its data
                elif self._look_for(hub) and peer and peer.in_contact:
                    node.send(_CHANNEL, hub, {**request, "name": name}, (asked := peer).incarnation)
                if seconds - start > self._timeout_seconds:
                    raise self._absence(answer["missing"] if peer and peer.in_contact else [hub])
        finally:
            self._answers.pop(name, None)
            if asked:
                node.send(_CHANNEL, hub, {"kind": "withdrawal"}, asked.incarnation)
        raise AssertionError("the wait has no end")

    def _look_for(self, hub: int) -> bool:
        """Has the node dial that rank. False while the job needs a store, and it has no address."""
        known = self.node.dialler.known
        if self._uses_store:
            if not (address := torch_store.look_up(self.process, hub, [hub])):
                return False
            known[hub] = address
        elif (
            hub not in known and self.process.rank
        ):  # rank 0 passes on the addresses that it learns
            self.node.meet(_CHANNEL, 0)
        self.node.meet(_CHANNEL, hub)
        peer = self.node.peers.get(hub)
        if peer and peer.rebuffs >= _MOST_REBUFFS and self.node.reactor.keys:
            raise InputError(
                f"Rank {hub} does not accept the token of rank {self.process.rank}. Set the "
                "same LOFTNN_TOKEN on every rank, and check that no other job has that port."
            )
        return True

    def _waiting(self, check: Check, ranks: Sequence[int]) -> Iterator[float]:
        """Yields the seconds so far whenever there may be news. Raises on a rank's refusal."""
        start, notice_at = time.monotonic(), _NOTICE_SECONDS
        while True:
            self._news.clear()
            yield (seconds := time.monotonic() - start)
            self._news.wait(_POLL_SECONDS)
            check()
            for rank in ranks:
                found = self.node.dialler.refusals.get(rank, [])
                if found and (found[-1].get("final") or len(found) >= _MOST_REFUSALS):
                    kind = PeerLostError if found[-1].get("ended") else InputError
                    raise kind(found[-1]["refused"])
            if seconds > notice_at:
                notice_at *= 4
                text = "Rank %d has waited %d s for the other ranks to start, of at most %g."
                log.warning(text, self.process.rank, seconds, self._timeout_seconds)

    def _absence(self, missing: list[int]) -> PeerLostError:
        return PeerLostError(
            f"{format_ranks(missing).capitalize()} of {self.process.world_size} did not arrive "
            f"within {self._timeout_seconds:g} s. Start every rank with a RANK of its own and the "
            "same WORLD_SIZE, MASTER_ADDR, MASTER_PORT and LOFTNN_TOKEN, if any. Check the "
            "firewall, or raise TIMEOUT_SECONDS."
        )


_shared: dict[Any, Rendezvous] = {}
_users = Counter[Rendezvous]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.clear)


@contextlib.contextmanager
def open_rendezvous(process: ProcessConfiguration, purpose: str = "") -> Iterator[Rendezvous]:
    """This process's rendezvous. Its port closes with its last user.

    The `purpose` is "recovery" or "sites" for a job in which a rank may start late.
    """
    keys = Keys.of(token) if (token := job_token()) else None
    if keys and dist.is_available() and dist.is_initialized():
        raise InputError(
            "This process has started torch's default process group, whose ports speak in the "
            "clear. With LOFTNN_TOKEN, do not call torch.distributed.init_process_group."
        )
    if keys:
        master_address(process.world_size)
    place = process.rank, process.world_size, master_host(), os.environ.get("MASTER_PORT")
    if (key := (*place, keys or purpose)) not in _shared:
        node = open_node(process, keys, purpose)
        _shared[key] = Rendezvous(process, node, not keys and purpose != "sites")
    _users[rendezvous := _shared[key]] += 1
    rendezvous.process = process
    try:
        yield rendezvous
    finally:
        _users[rendezvous] -= 1
        if not _users[rendezvous]:
            del _users[rendezvous]
            if _shared.pop(key, None):  # else this is a forked child
                rendezvous.node.close()
