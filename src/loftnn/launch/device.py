"""What `loftnn host` and `loftnn join` share: describing this device, and running its command."""

import contextlib
import platform
import secrets
import shutil
import socket
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence

import psutil

from loftnn.comm.lobby import Seat
from loftnn.errors import InputError
from loftnn.host import processor_name, usable_cores
from loftnn.units import format_bytes, printable

LOFTNN = [sys.executable, "-m", "loftnn"]
GRACE_SECONDS = 10.0  # for a rank to say why it ends


def own_seat(is_bare: bool) -> Seat:
    name, cores = socket.gethostname(), len(usable_cores())
    processor = f"{processor_name()} ({platform.machine()}) with {cores} core{'s' * (cores > 1)}"
    description = f"{name}, {processor}, {format_bytes(psutil.virtual_memory().total)}"
    return Seat(secrets.token_hex(8), f"{name} {uuid.getnode()}", description, is_bare)


def say(text: str) -> None:
    print(printable(text), flush=True)


def checked_command(command: Sequence[str]) -> list[str]:
    """The command to run. `loftnn` is this installation's, whether or not it is on the path."""
    if command[0] == "loftnn":
        return [*LOFTNN, *command[1:]]
    if not shutil.which(command[0]):
        raise InputError("The first word after -- names no program. Give the command there.")
    return list(command)


@contextlib.contextmanager
def running(
    command: Sequence[str], environment: Mapping[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    """A process that ends with the block. Ctrl-C reaches it from the terminal."""
    try:
        process = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise InputError(f"Cannot run {command[0]!r}: {error.strerror}. Check it.") from None
    try:
        yield process
    except KeyboardInterrupt:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        raise
    finally:
        process.kill()
        process.wait()
