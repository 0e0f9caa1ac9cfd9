"""What the operating system tells about this machine, its processes and its network."""

import contextlib
import os
import platform
import random
import socket
import sys
from importlib import metadata
from pathlib import Path

_OWN_PORTS = range(10_000, 20_000)


def usable_cores() -> list[int]:
    """The numbers of the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def processor_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    names = (
        line.partition(":")[2] for line in lines if line.startswith(("model name", "CPU part"))
    )
    return next(names, platform.processor()).strip()


def peak_resident_bytes(process: int | str = "self") -> int:
    """A process's peak resident memory, on Linux.

    getrusage would also count the peak of the process that started it.
    """
    line = Path(f"/proc/{process}/status").read_text(errors="replace").partition("VmHWM:")[2]
    return 1024 * int(line.split()[0]) if line else 0


def allow_open_files(count: int) -> None:
    """Raises this process's limit on open files to that, as far as the system lets it."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource  # Windows has neither this nor such a limit

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard % 2**64), hard))


def free_port() -> int:
    """A TCP port that was free on loopback a moment ago, and that the system gives to nobody."""
    for port in random.SystemRandom().sample(_OWN_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"No port from {_OWN_PORTS[0]} to {_OWN_PORTS[-1]} is free.")


def route_to(host: str) -> str:
    """The local address that packets to `host` leave from. Nothing is sent."""
    try:
        found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
        family, kind, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError:
        return "127.0.0.1"


def is_loopback(host: str) -> bool:
    """Whether that name or address stands for the machine itself, wherever it is used."""
    return host in ("localhost", "::1") or host.startswith("127.")


def library_version(name: str) -> str | None:
    """The version of an installed package, without the name of its build."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(name).partition("+")[0]
    return None


def shell_status(code: int) -> int:
    """A process's exit code as a shell gives it: 128 and the number of a signal that ended it."""
    return code if code >= 0 else 128 - code
