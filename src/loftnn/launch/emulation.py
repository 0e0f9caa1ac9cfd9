"""Running a command once for each device of a cluster, under its speeds, memory and links."""

import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from typing import IO

import psutil

from loftnn.cluster import Cluster, Member
from loftnn.errors import InputError
from loftnn.host import peak_resident_bytes, usable_cores
from loftnn.launch.local import MOST_LOCAL_RANKS, Ranks, rank_environment
from loftnn.launch.namespaces import INTERFACE, Host, name_hosts, run_isolated
from loftnn.launch.switch import Switch, address_of
from loftnn.launch.throttle import Allotment, Throttle, allot
from loftnn.units import format_bytes

_MASTER_PORT = 29500
_CHECK_SECONDS = 0.25
_LAST_OUTPUT_SECONDS = 30.0
_LONGEST_LINE_BYTES = 1 << 16
_REAL_TIME_PRIORITY = 10


def emulate(cluster: Cluster, speeds: Sequence[float], command: Sequence[str]) -> int:
    """`speeds` are in cores. Returns the status of the first device that failed, or 0."""
    if len(speeds) > MOST_LOCAL_RANKS:
        raise InputError(
            f"The cluster has {len(speeds)} devices. Emulate at most {MOST_LOCAL_RANKS}, or use "
            "loftnn plan, which needs no process for each."
        )
    if not shutil.which(command[0]):
        raise InputError(f"There is no program {command[0]!r}. Give the command after --.")
    allotments, loads = allot(speeds, usable_cores())
    if (busiest := max(loads.values())) > 1 + 1e-9:
        warnings.warn(
            f"The devices need more than the {len(loads)} cores here, and may run up to "
            f"{busiest:.2g} times slower than their speeds, which add up to {sum(speeds):.3g}. "
            "For true ratios, scale all speeds and rates down.",
            stacklevel=2,
        )
    spare = [core for core, load in loads.items() if load == min(loads.values())]
    return run_isolated(functools.partial(_supervise, cluster, allotments, spare, command))


def _supervise(
    cluster: Cluster, allotments: Sequence[Allotment], cores: list[int], command: Sequence[str]
) -> int:
    names = _host_names(cluster.members)
    name_hosts({name: address_of(rank) for rank, name in enumerate(names)})
    devices = [
        _Device(member, Host(names[rank], address_of(rank)), allotments[rank])
        for rank, member in enumerate(cluster.members)
    ]
    switch = Switch(cluster, [device.host.port for device in devices])
    with Ranks() as ranks:
        outputs = [
            (device.member.name, device.start(ranks, command, rank, len(devices)))
            for rank, device in enumerate(devices)
        ]
        labelling = _label(outputs)
        os.sched_setaffinity(0, cores)
        with contextlib.suppress(PermissionError):  # it only makes the timing more exact
            policy = os.SCHED_FIFO | os.SCHED_RESET_ON_FORK
            os.sched_setscheduler(0, policy, os.sched_param(_REAL_TIME_PRIORITY))
        while (status := ranks.outcome()) is None:
            processes = _others()
            for device in devices:
                device.check(processes)
            next_check = time.monotonic() + _CHECK_SECONDS
            while (now := time.monotonic()) < next_check:
                switch.run_until(min(next_check, *(device.throttle.act(now) for device in devices)))
    for process in _others():  # what the commands left behind holds the outputs open
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)
    for thread in labelling:
        thread.join(_LAST_OUTPUT_SECONDS)
    return status


def _others() -> list[int]:
    """The processes of the devices, which are all that this PID namespace shows."""
    return [process for process in psutil.pids() if process != os.getpid()]


class _Device:
    def __init__(self, member: Member, host: Host, allotment: Allotment) -> None:
        self.member, self.host, self.throttle = member, host, Throttle(allotment)
        self._cores = allotment.cores

    def start(
        self, ranks: Ranks, command: Sequence[str], rank: int, count: int
    ) -> "subprocess.Popen[bytes]":
        environment = {
            **rank_environment(rank, count, _MASTER_PORT),
            "LOCAL_RANK": "0",
            "MASTER_ADDR": address_of(0),
            "GLOO_SOCKET_IFNAME": INTERFACE,
            "OMP_NUM_THREADS": str(len(self._cores)),
            "PYTHONUNBUFFERED": "1",
        }
        if self.member.memory_bytes:
            environment["LOFTNN_MEMORY_LIMIT"] = str(self.member.memory_bytes)

        def prepare() -> None:
            self.host.enter()
            os.sched_setaffinity(0, self._cores)

        pipe = subprocess.PIPE
        try:
            return ranks.start(
                command, environment, prepare, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe
            )
        except OSError as error:
            raise InputError(f"Cannot run {command[0]!r}: {error.strerror}. Check it.") from None

    def check(self, processes: Sequence[int]) -> None:
        """Finds this device's processes among those, and kills any that is over its memory."""
        groups, limit = set(), self.member.memory_bytes
        for process in filter(self.host.holds, processes):
            with contextlib.suppress(OSError):  # it has just ended
                groups.add(os.getpgid(process))
                if limit and (peak := peak_resident_bytes(process)) > limit:
                    os.kill(process, signal.SIGKILL)
                    print(
                        f"[{self.member.name}] Out of memory: killed a process that held "
                        f"{format_bytes(peak)}. The device has {format_bytes(limit)}.",
                        file=sys.stderr,
                    )
        self.throttle.groups = groups - {0}


def _host_names(members: Sequence[Member]) -> list[str]:
    names = [member.name for member in members]
    usable = all(re.fullmatch(r"(?!localhost$)[a-z][a-z0-9-]{0,62}", n, re.I | re.A) for n in names)
    return names if usable else [f"device-{rank}" for rank in range(len(names))]


def _label(outputs: Sequence[tuple[str, "subprocess.Popen[bytes]"]]) -> list[threading.Thread]:
    """In threads, so that a slow reader never holds up the network."""
    lock, width = threading.Lock(), max(len(name) for name, _ in outputs) + 3

    def copy(label: bytes, source: IO[bytes], sink: IO[bytes]) -> None:
        with source, contextlib.suppress(OSError):  # a closed reader reaches the command too
            while line := source.readline(_LONGEST_LINE_BYTES):
                with lock:
                    sink.write(label + line.removesuffix(b"\n") + b"\n")
                    sink.flush()

    threads = [
        threading.Thread(target=copy, args=(f"[{name}]".ljust(width).encode(), *pair), daemon=True)
        for name, process in outputs
        for pair in ((process.stdout, sys.stdout.buffer), (process.stderr, sys.stderr.buffer))
    ]
    for thread in threads:
        thread.start()
    return threads
