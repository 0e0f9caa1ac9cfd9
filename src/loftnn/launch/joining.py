"""`loftnn join`: getting a rank from a host, running a command as that, and telling of its end."""

import contextlib
import json
import time
from collections.abc import Sequence
from dataclasses import asdict

from loftnn.comm.lobby import Hosting
from loftnn.errors import InputError, PeerLostError
from loftnn.host import library_version, shell_status
from loftnn.launch.device import (
    GRACE_SECONDS,
    LOFTNN,
    checked_command,
    own_seat,
    running,
    say,
)
from loftnn.launch.hosting import LIBRARIES
from loftnn.launch.invitation import VARIABLE, Invitation
from loftnn.net.dialling import VERSION
from loftnn.net.keys import Keys
from loftnn.net.peer import Note, encode
from loftnn.net.reactor import Address, Connection, Reactor

_REACH_SECONDS, _REDIAL_SECONDS, _MOST_REBUFFS = 10.0, 5.0, 3


class Guest:
    """Keeps greeting the host, across outages and restarts. `news` has all that it has answered."""

    def __init__(self, invitation: Invitation, is_bare: bool) -> None:
        self._address, self._seat = (invitation.host, invitation.port), own_seat(is_bare)
        self._libraries = {n: library_version(n) for names in LIBRARIES.values() for n in names}
        self._connection: Connection | None = None
        self.news: Note = {}
        self.status: int | None = None  # with which its command has ended
        self.heard_at, self.rebuffs, self.is_refused = time.monotonic(), 0, False
        self.reactor = Reactor(None, Keys.of(invitation.token), lambda *_: None, self.greet)
        self.reactor.start()
        self.reactor.soon(self.greet)

    def greet(self) -> None:
        if self._connection and not self._connection.closed:
            if self._connection.answered:
                self._connection.send(self._greeting())
            if time.monotonic() < max(self.heard_at, self._connection.opened_at) + _REDIAL_SECONDS:
                return
            self._connection.on_close = lambda: None
            self._connection.close()
        self.reactor.probe(self._address, self._dial, self._on_refused, careful=self.rebuffs > 0)

    def _greeting(self) -> bytes:
        state = {name: self.news.get(name) for name in ("start", "has_begun", "recovers")}
        own = {"guest": asdict(self._seat), "version": VERSION, "libraries": self._libraries}
        return encode({**own, **state, "status": self.status})

    def _dial(self, address: Address) -> None:
        def on_close() -> None:
            self.rebuffs = 0 if new.answered else self.rebuffs + 1

        if not self._connection or self._connection.closed:
            new = self._connection = self.reactor.dial(address, self._greeting())
            new.on_frame, new.on_close, self.is_refused = self._hear, on_close, False

    def _hear(self, frame: memoryview) -> None:
        answer = json.loads(bytes(frame))
        if self.news.get("has_begun"):  # a restarted host knows less than this guest
            answer = {name: answer[name] for name in answer.keys() - {"has_begun", "recovers"}}
        self.news, self.heard_at = {**self.news, **answer}, time.monotonic()

    def _on_refused(self) -> None:
        self.is_refused = True


def join(invitation: Invitation, command: Sequence[str], seconds: float) -> int:
    """Waits up to `seconds` for the job to start, and gives the command's status."""
    words = checked_command(command) if command else [*LOFTNN, "help-host"]
    guest = Guest(invitation, is_bare=not command)
    with contextlib.closing(guest.reactor):
        try:
            start = _await_start(guest, invitation, seconds)
            place = [int(start[name]) for name in ("rank", "local_rank", "world_size")]
            say(
                f"This device is rank {place[0]}." + " The host shows the progress." * (not command)
            )
            hosting = Hosting(has_helpers=bool(start["has_helpers"]))
            with running(words, {**invitation.environment(*place), **hosting.variables()}) as child:
                deadline = None
                while child.poll() is None:
                    news, now = guest.news, time.monotonic()
                    has_begun = news.get("has_begun")
                    if "ended" in news and not (
                        has_begun and (news["recovers"] or not news["status"])
                    ):
                        deadline = deadline or now + GRACE_SECONDS * bool(has_begun)
                        if now >= deadline:
                            raise PeerLostError(news["refused"])
                    time.sleep(0.05)
                guest.status = shell_status(child.wait())
            if not (command or guest.status):
                say("The job has ended.")
            return guest.status
        finally:
            _take_leave(guest)


def _await_start(guest: Guest, invitation: Invitation, seconds: float) -> Note:
    deadline, shown, place = time.monotonic() + seconds, None, invitation.place
    while "start" not in (news := guest.news):
        if "refused" in news:
            raise InputError(news["refused"])
        if guest.rebuffs >= _MOST_REBUFFS:
            raise InputError(
                f"The host at {place} does not accept this invitation's token. Copy the invitation "
                "again: a host that has started anew may have printed another."
            )
        if not news and time.monotonic() > guest.heard_at + _REACH_SECONDS:
            if guest.is_refused:
                raise PeerLostError(
                    f"Nothing listens at {place}. Its job may be over, or loftnn host may not run "
                    "yet. If that has just started its command, try again in a moment."
                )
            raise PeerLostError(
                f"No host answers at {place}. Open or forward that TCP port on its side, or give "
                "loftnn host an --address that this device can reach."
            )
        if time.monotonic() > deadline:
            raise PeerLostError(
                f"The job at {place} did not start within {seconds:g} s. See the host's output, or "
                "raise TIMEOUT_SECONDS."
            )
        line = f"Joined {place}. Waiting for {news['waiting']}." if news else f"Dialling {place}."
        if news and time.monotonic() > guest.heard_at + _REDIAL_SECONDS:
            line = (
                f"The host has gone. Waiting for it to return, with this invitation in {VARIABLE}."
            )
        if shown != (shown := line):
            say(line)
        time.sleep(0.05)
    return dict(news["start"])


def _take_leave(guest: Guest) -> None:
    """Tells the host, which cannot see a process end behind a router."""
    guest.status = 1 if guest.status is None else guest.status
    guest.reactor.soon(guest.greet)
    deadline = time.monotonic() + (GRACE_SECONDS if guest.status else 1.0)
    while guest.news and not (guest.is_refused or guest.news.keys() & {"noted", "refused"}):
        if time.monotonic() > deadline:
            break
        time.sleep(0.02)
