"""Giving out ranks to the devices that run `loftnn join`.

`loftnn host` has the lobby until all have come. Then its command takes over the port, as rank 0,
and goes on from the `Hosting` in its environment. Each guest repeats its greeting with every beat.
"""

import contextlib
import functools
import json
import logging
import os
import threading
import time
from dataclasses import asdict, dataclass, field

import psutil

from loftnn.host import library_version
from loftnn.net.dialling import VERSION
from loftnn.net.node import Node
from loftnn.net.peer import STALL_SECONDS, Event, Note, encode
from loftnn.net.reactor import BEAT_SECONDS, Connection

MOST_DEVICES = 64
_VARIABLE = "LOFTNN_HOSTING"
_GONE_SECONDS = 10.0

log = logging.getLogger("loftnn")


@dataclass
class Seat:
    """A rank's guest. `ticket` tells its process from others, and `machine` its machine."""

    ticket: str
    machine: str
    description: str
    is_bare: bool


@dataclass
class Hosting:
    """What `host` and `join` tell the command that they start."""

    parent: int = field(default_factory=os.getpid)
    world_size: int = 0
    libraries: list[str] | None = None  # that the host's `train` or `finetune` builds a model with
    has_helpers: bool = False  # whether only rank 0 has data
    seats: dict[int, Seat] = field(default_factory=dict)

    def variables(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @staticmethod
    @functools.cache
    def from_env() -> "Hosting | None":
        """Also has this process end with its parent, which only Linux could do for it."""
        if not (text := os.environ.pop(_VARIABLE, None)):
            return None
        found = Hosting(**json.loads(text))
        found.seats = {int(rank): Seat(**seat) for rank, seat in json.loads(text)["seats"].items()}
        threading.Thread(target=_end_with, args=(found.parent,), daemon=True).start()
        return found


class Lobby:
    """Answers guests, on the reactor's thread. `node` is rank 0's, once the command runs."""

    def __init__(self, hosting: Hosting, node: Node | None = None) -> None:
        self.hosting, self._node, self._opened_at = hosting, node, time.monotonic()
        self.is_gathering = node is None
        self.has_met = self.recovers = False  # the job's ranks have, and it takes more
        self.turned_away: list[str] = []
        self._last_refused = None
        self._heard_at = dict.fromkeys(hosting.seats, self._opened_at)

    def on_guest(self, connection: Connection, greeting: Note) -> None:
        connection.on_frame = lambda frame: self.on_guest(connection, json.loads(bytes(frame)))
        connection.send(encode(self._answer(greeting)))

    def present(self) -> dict[int, Seat]:
        """The seats of the guests that still greet."""
        now, seats = time.monotonic(), dict(self.hosting.seats)
        return {
            r: seat for r, seat in seats.items() if r and now < self._heard_at[r] + _GONE_SECONDS
        }

    def _answer(self, greeting: Note) -> Note:
        hosting, seats = self.hosting, self.hosting.seats
        if greeting["version"] != VERSION:
            return self._refusal(greeting, _mismatch("LoftNN", VERSION, greeting["version"]))
        guest, claim = Seat(**greeting["guest"]), greeting["start"]
        if [*map(type, vars(guest).values())] != [str, str, str, bool]:
            raise ValueError("it is no guest")
        rank = next((rank for rank, seat in seats.items() if seat.ticket == guest.ticket), None)
        if rank is None and claim and claim["rank"] in range(1, MOST_DEVICES):
            if (rank := claim["rank"]) in self.present():
                return {"waiting": "another device with this rank to leave"}
            is_training = greeting["has_begun"] and greeting["status"] is None
            if is_training and greeting["recovers"] and self.is_gathering:  # it outlived its host
                self.is_gathering, hosting.has_helpers = False, bool(claim["has_helpers"])
            elif greeting["has_begun"] and self.is_gathering:  # a guest of an earlier job
                return {"noted": True}
        elif rank is None:
            if reason := self._objection(guest, greeting["libraries"]):
                return self._refusal(greeting, reason)
            if self._node and time.monotonic() < self._opened_at + STALL_SECONDS:
                return {"waiting": "the host to hear from the others"}
            if (rank := self._free_rank(guest)) is None:
                if not self.has_met:  # another's command may yet fail to start
                    return {"waiting": "a rank to become free"}
                return self._refusal(greeting, self._why_full())
        seats[rank], self._heard_at[rank] = guest, time.monotonic()
        if greeting["status"] is not None:
            self._on_end(rank, greeting["status"])
            return {"noted": True}
        if self.is_gathering:
            missing = hosting.world_size - 1 - len(self.present())
            return {"waiting": f"{missing} more to join" if missing else "the host to start"}
        local = sum(seat.machine == guest.machine for other, seat in seats.items() if other < rank)
        start = {"rank": rank, "local_rank": local, "has_helpers": hosting.has_helpers}
        return {
            "start": {**start, "world_size": max(hosting.world_size, rank + 1)},
            "has_begun": self.has_met,
            "recovers": self.recovers,
        }

    def _refusal(self, greeting: Note, reason: str) -> Note:
        if self.is_gathering and (ticket := greeting["guest"]["ticket"]) != self._last_refused:
            self._last_refused = ticket
            self.turned_away.append(f"{greeting['guest']['description']}: {reason}")
        return {"refused": reason}

    def _objection(self, guest: Seat, theirs: dict[str, str | None]) -> str | None:
        hosting = self.hosting
        if guest.is_bare and hosting.libraries is None:
            return "The host runs a command of its own. Give the same to loftnn join, after --."
        if guest.is_bare and not (self.is_gathering or hosting.has_helpers):
            return "Every device of this job has the data. Give the host's command after --."
        for name in hosting.libraries or ():
            if theirs.get(name) != (own := library_version(name)):
                return _mismatch(name, own, theirs.get(name))
        return None

    def _free_rank(self, guest: Seat) -> int | None:
        """A device gets its former rank. In a running job, any other gets a new one."""
        seats, peers = self.hosting.seats, self._node.peers if self._node else {}
        taken = {0, *self.present(), *(r for r, peer in peers.items() if peer.in_contact)}
        free = [rank for rank in range(MOST_DEVICES) if rank not in taken]
        if not self.has_met:
            return next((rank for rank in free if rank < self.hosting.world_size), None)
        former = [rank for rank in free if rank in seats and seats[rank].machine == guest.machine]
        unused = [rank for rank in free if rank not in seats and rank not in peers]
        return next(iter(former + unused), None) if self.recovers else None

    def _why_full(self) -> str:
        if self.recovers and self.has_met:
            return f"The job has had {MOST_DEVICES} devices, which is the most."
        return (
            f"The job has its {self.hosting.world_size} devices. Only one that runs with --recover "
            "or recovery= takes more."
        )

    def _on_end(self, rank: int, status: int) -> None:
        self._heard_at[rank] = -_GONE_SECONDS - STALL_SECONDS
        peer = self._node and self._node.peers.get(rank)
        if peer and peer.incarnation:
            peer.end(Event.DIED)
        if status and not (self.has_met or self.is_gathering):
            del self.hosting.seats[rank]
            text = "The command of rank %d has ended with status %s. Run loftnn join again there."
            log.warning(text, rank, status)


def hosted_lobby(node: Node) -> Lobby | None:
    """The lobby of the command that `loftnn host` has started."""
    if not (hosting := Hosting.from_env()) or node.identity.global_rank:
        return None
    lobby = Lobby(hosting, node)
    node.dialler.on_guest = lobby.on_guest
    return lobby


def _mismatch(name: str, hosts: str | None, guests: str | None) -> str:
    return (
        f"The host has {name} {hosts}, and the joining device has {guests or 'none'}. Install one "
        "version on both."
    )


def _end_with(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(BEAT_SECONDS)
    os._exit(1)
