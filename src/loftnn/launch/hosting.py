"""`loftnn host`: inviting devices, and running a command as rank 0 once all have come."""

import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from loftnn.comm.addresses import listening_host
from loftnn.comm.lobby import Hosting, Lobby, Seat
from loftnn.errors import InputError, PeerLostError
from loftnn.host import is_loopback, route_to, shell_status
from loftnn.launch.device import checked_command, own_seat, running, say
from loftnn.launch.invitation import VARIABLE, Invitation
from loftnn.net.keys import Keys, job_token
from loftnn.net.peer import STALL_SECONDS, Note, encode
from loftnn.net.reactor import BEAT_SECONDS, Connection, Reactor

DEFAULT_PORT = 29500
LIBRARIES = {"gpt": [], "vision": ["torchvision"], "finetune": ["transformers", "peft"]}
_ANY_ADDRESS = "192.0.2.1"  # kept for documentation, so the way to it is the default route


def host(
    devices: int, port: int | None, address: str | None, command: Sequence[str], seconds: float
) -> int:
    """Waits up to `seconds` for the others, and gives the command's status."""
    words, invitation = checked_command(command), _invitation(address, port)
    hosting = Hosting(world_size=devices, libraries=_libraries(command), seats={0: own_seat(False)})
    lobby = Lobby(hosting)
    with _listening(invitation, lobby.on_guest, {"refused": "The host is starting."}):
        own = "" if hosting.libraries is not None else " -- COMMAND"
        say("On each other device, run this. Keep it secret.\n")
        say(f"    loftnn join {invitation.text}{own}\n")
        if own:
            say("COMMAND is that device's own copy of the host's command.")
        say(f"Rank 0: {hosting.seats[0].description}")
        _gather(lobby, seconds)
        time.sleep(2 * BEAT_SECONDS)  # for each guest's next greeting, which learns its rank
    environment = {**invitation.environment(0, 0, devices), **hosting.variables()}
    with running(words, environment) as process:
        status = shell_status(process.wait())
    if status:
        say(f"To start again with the same invitation, put it into {VARIABLE}.")
    text = f"The host's command has ended with status {status}. See its output."
    news = {"refused": text, "final": True, "ended": True, "status": status}
    with (
        contextlib.suppress(InputError),  # a process that the command has left may have the port
        _listening(invitation, lambda connection, _: connection.send(encode(news)), news),
    ):
        time.sleep(STALL_SECONDS)
    return status


def _gather(lobby: Lobby, seconds: float) -> None:
    hosting, deadline = lobby.hosting, time.monotonic() + seconds
    shown: dict[int, Seat] | None = None
    while lobby.is_gathering:
        while lobby.turned_away:
            say(f"Turned away {lobby.turned_away.pop(0)}")
        present = lobby.present()
        missing = hosting.world_size - 1 - len(present)
        if present != shown:
            for rank, seat in (shown or {}).items():
                if present.get(rank) != seat:
                    say(f"Rank {rank} has left.")
            for rank, seat in sorted(present.items()):
                if (shown or {}).get(rank) != seat:
                    say(f"Rank {rank}: {seat.description}")
            shown, devices = present, f"{missing} more device{'s' * (missing > 1)}"
            say(f"Waiting for {devices}." if missing else "All have come.")
        if not missing:
            hosting.has_helpers = any(seat.is_bare for seat in present.values())
            lobby.is_gathering = False
            return
        if time.monotonic() > deadline:
            raise PeerLostError(
                f"{missing} of {hosting.world_size} devices did not join within {seconds:g} s. "
                "Check --devices, which counts this one too, or raise TIMEOUT_SECONDS."
            )
        time.sleep(0.05)
    say("The job is under way, and this device rejoins it.")


@contextlib.contextmanager
def _listening(
    invitation: Invitation, on_guest: Callable[[Connection, Note], None], for_ranks: Note
) -> Iterator[None]:
    def accept(connection: Connection, frame: memoryview) -> None:
        if "guest" in (greeting := json.loads(bytes(frame))):
            return on_guest(connection, greeting)
        connection.send(encode(for_ranks))

    address = listening_host(invitation.host, True), invitation.port
    try:
        reactor = Reactor(address, Keys.of(invitation.token), accept, lambda: None)
    except OSError as error:
        raise InputError(
            f"Cannot listen at port {invitation.port} ({error.strerror}). Give another --port."
        ) from None
    reactor.start()
    with contextlib.closing(reactor):
        yield


def _invitation(address: str | None, port: int | None) -> Invitation:
    """The one in the environment, if any. The options change its place."""
    if text := os.environ.get(VARIABLE):
        earlier = Invitation.parse(text)
        token, address, port = earlier.token, address or earlier.host, port or earlier.port
    else:
        token = job_token() or secrets.token_hex(32)
    new = Invitation(token, (address or _own_address()).strip("[]"), port or DEFAULT_PORT)
    try:
        return Invitation.parse(new.text)
    except InputError:
        raise InputError(
            "Give --address a name or an IP address without a port, and a token without spaces."
        ) from None


def _own_address() -> str:
    entries = (entry for found in psutil.net_if_addrs().values() for entry in found)
    found = [route_to(_ANY_ADDRESS), *(e.address for e in entries if e.family == socket.AF_INET)]
    return next((address for address in found if not is_loopback(address)), found[0])


def own_arguments(command: Sequence[str]) -> list[str]:
    """What follows `loftnn` in that command. It is empty for any other program."""
    names = [Path(command[0]).stem, *command[1:]]
    return names[3:] if names[1:3] == ["-m", "loftnn"] else names[1:] * (names[0] == "loftnn")


def _libraries(command: Sequence[str]) -> list[str] | None:
    """What a device needs to help with that command. None if it must run the command itself."""
    rest = own_arguments(command)
    if rest[:1] == ["train"] and not any(word.startswith("--sites") for word in rest):
        return LIBRARIES["vision" if "vision" in rest else "gpt"]
    return LIBRARIES["finetune"] if rest[:1] == ["finetune"] else None
