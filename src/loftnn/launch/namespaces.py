"""Unnamed Linux namespaces. They and their processes end with the process that made them."""

import contextlib
import ctypes
import os
import signal
import socket
import struct
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

from loftnn.errors import LoftError
from loftnn.host import shell_status
from loftnn.launch.local import ENDING_SIGNALS, end_with_parent

INTERFACE = "eth0"

_NEW_MOUNTS, _NEW_HOST_NAME, _NEW_USERS = 0x20000, 0x4000000, 0x10000000
_NEW_PROCESSES, _NEW_NETWORK = 0x20000000, 0x40000000
_HARMLESS_MOUNT, _BIND, _ALL_PRIVATE = 0xE, 0x1000, 0x44000
_SET_FLAGS, _SET_ADDRESS, _SET_MASK, _SET_QUEUE = 0x8914, 0x8916, 0x891C, 0x8943
_TUN_ATTACH, _TUN_OFFLOAD = 0x400454CA, 0x400454D0
_TUN_WITH_OFFLOAD_HEADER, _CHECKSUMS_AND_SEGMENTS, _UP = 0x5001, 0x3, 0x1
_QUEUED_PACKETS = 4096


def _call_libc(name: str, *args: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _not_permitted(what: str, error: OSError) -> LoftError:
    return LoftError(
        f"This machine does not let you {what} ({error.strerror}). Run loftnn emulate as root. "
        "A container also needs --cap-add SYS_ADMIN --cap-add NET_ADMIN --device /dev/net/tun."
    )


def run_isolated(function: Callable[[], int]) -> int:
    """Runs `function` as the first process of a new PID namespace, and returns its status."""
    if sys.platform != "linux":
        raise LoftError(
            "loftnn emulate needs Linux network namespaces. Run it in a Linux virtual machine. "
            "To see a cluster's plan without them, use loftnn plan."
        )

    def enter_namespaces() -> int:
        user, group = os.geteuid(), os.getegid()
        try:
            _call_libc("unshare", _NEW_MOUNTS | _NEW_PROCESSES | (_NEW_USERS if user else 0))
            if user:
                Path("/proc/self/setgroups").write_text("deny")
                Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
                Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
            _call_libc("mount", b"none", b"/", None, _ALL_PRIVATE, None)
        except OSError as error:
            raise _not_permitted("make namespaces", error) from None
        return _in_child(first_process)

    def first_process() -> int:
        try:
            _call_libc("mount", b"proc", b"/proc", b"proc", _HARMLESS_MOUNT, None)
        except OSError as error:
            raise _not_permitted("mount /proc in a namespace", error) from None
        return function()

    return _in_child(enter_namespaces)


def _in_child(function: Callable[[], int]) -> int:
    """Runs `function` in a forked child, and returns its status.

    The child gets this process's signals, and its LoftError is raised here.
    """
    sys.stdout.flush()
    reading, writing = os.pipe()
    if not (child := os.fork()):
        status = 1
        try:
            end_with_parent()
            status = function()
        except LoftError as error:
            os.write(writing, str(error).encode()[:4096])
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)
    os.close(writing)
    before = {n: signal.signal(n, lambda n, _: os.kill(child, n)) for n in ENDING_SIGNALS}
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    for number, handler in before.items():
        signal.signal(number, handler)
    with os.fdopen(reading, errors="replace") as pipe:
        if message := pipe.read():
            raise LoftError(message)
    return shell_status(status)


def name_hosts(addresses: Mapping[str, str]) -> None:
    """Mounts an /etc/hosts with those names, which only the processes of `run_isolated` see."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(
            f"{a} {name}\n" for name, a in {"localhost": "127.0.0.1", **addresses}.items()
        )
        # torch's store looks its clients up by their IPv6 form, and warns if it finds none.
        file.writelines(f"::ffff:{address} {name}.mapped\n" for name, address in addresses.items())
        file.flush()
        if Path("/etc/hosts").exists():
            _call_libc("mount", os.fsencode(file.name), b"/etc/hosts", None, _BIND, None)


class Host:
    """A network namespace with one interface, whose packets are read and written on `tun_fd`.

    Each packet has a virtio header, so that one can carry 64 KiB of TCP segments.
    """

    def __init__(self, name: str, address: str) -> None:
        import fcntl  # which only Unix has

        def configure(handle: int, request: int, value: bytes, interface: str = INTERFACE) -> None:
            fcntl.ioctl(handle, request, struct.pack("16s24s", interface.encode(), value))

        try:
            _call_libc("unshare", _NEW_NETWORK | _NEW_HOST_NAME)
            self.tun_fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
            configure(self.tun_fd, _TUN_ATTACH, struct.pack("H", _TUN_WITH_OFFLOAD_HEADER))
        except OSError as error:
            raise _not_permitted("make a network interface with /dev/net/tun", error) from None
        fcntl.ioctl(self.tun_fd, _TUN_OFFLOAD, _CHECKSUMS_AND_SEGMENTS)
        socket.sethostname(name)
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
            for request, text in ((_SET_ADDRESS, address), (_SET_MASK, "255.255.255.0")):
                value = struct.pack("HH4s", socket.AF_INET, 0, socket.inet_aton(text))
                configure(handle.fileno(), request, value)
            for interface in ("lo", INTERFACE):
                configure(handle.fileno(), _SET_FLAGS, struct.pack("H", _UP), interface)
            with contextlib.suppress(PermissionError):  # only root may; the default is 500
                configure(handle.fileno(), _SET_QUEUE, struct.pack("i", _QUEUED_PACKETS))
        self._handles = [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in ("net", "uts")]
        self._identity = os.fstat(self._handles[0]).st_ino

    def enter(self) -> None:
        """Moves the calling process into this host's namespaces."""
        for handle in self._handles:
            _call_libc("setns", handle, 0)

    def contains(self, process: int) -> bool:
        """Whether the process with that id runs in this host's network namespace."""
        try:
            return Path(f"/proc/{process}/ns/net").stat().st_ino == self._identity
        except OSError:
            return False
