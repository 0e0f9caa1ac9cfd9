"""Running a command once for each device of a cluster, under its speeds, memory and links."""

import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Iterable, Sequence

import psutil

from loftnn.cluster import Cluster, Member
from loftnn.errors import InputError
from loftnn.host import peak_resident_bytes, usable_cores
from loftnn.launch.faults import Fault
from loftnn.launch.local import MOST_LOCAL_RANKS, RankProcesses, rank_environment
from loftnn.launch.namespaces import INTERFACE, Host, name_hosts, run_isolated
from loftnn.launch.output import PrefixedOutput
from loftnn.launch.switch import Switch, address_of
from loftnn.launch.throttle import CpuShare, Throttle, assign_cores
from loftnn.launch.timetable import FaultSchedule, TimedFault
from loftnn.units import format_bytes

_MASTER_PORT = 29500
_CHECK_SECONDS = 0.25
_REAL_TIME_PRIORITY = 10


def emulate(
    cluster: Cluster,
    speeds: Sequence[float],
    command: Sequence[str],
    faults: Sequence[TimedFault],
    time_scale: float,
) -> int:
    """Runs `command` for each device, in network namespaces. `speeds` are in cores.

    Returns the status of the first device that failed by itself, or 0.
    """
    if len(speeds) > MOST_LOCAL_RANKS:
        raise InputError(
            f"The cluster has {len(speeds)} devices. Emulate at most {MOST_LOCAL_RANKS}, or use "
            "loftnn plan, which needs no process for each."
        )
    if not shutil.which(command[0]):
        raise InputError(f"There is no program {command[0]!r}. Give the command after --.")
    shares, loads = assign_cores(speeds, usable_cores())
    if (busiest := max(loads.values())) > 1 + 1e-9:
        warnings.warn(
            f"The devices need more than the {len(loads)} cores here, and may run up to "
            f"{busiest:.2g} times slower than their speeds, which add up to {sum(speeds):.3g}. "
            "For true ratios, scale all speeds and rates down.",
            stacklevel=2,
        )
    spare = [core for core, load in loads.items() if load == min(loads.values())]
    with FaultSchedule(cluster, faults, time_scale) as timetable:
        supervise = functools.partial(_supervise, cluster, shares, spare, command, timetable)
        return run_isolated(supervise)


def _supervise(
    cluster: Cluster,
    shares: Sequence[CpuShare],
    cores: list[int],
    command: Sequence[str],
    timetable: FaultSchedule,
) -> int:
    """Starts the devices, then forwards packets, throttles and applies faults until they end."""
    names = _host_names(cluster.members)
    name_hosts({name: address_of(rank) for rank, name in enumerate(names)})
    devices = [
        _Device(rank, member, Host(names[rank], address_of(rank)), shares[rank])
        for rank, member in enumerate(cluster.members)
    ]
    switch = Switch(cluster, [device.host.tun_fd for device in devices])
    output = PrefixedOutput([member.name for member in cluster.members])
    with RankProcesses(keep_going=True) as ranks:

        def start(device: _Device) -> None:
            process = device.start(ranks, command, len(devices), str(timetable.path))
            output.relay(device.member.name, process)

        def apply_faults(faults: Iterable[Fault]) -> None:
            for fault in faults:
                if fault.text:
                    output.say(f"{time.monotonic() - began:.1f} s: {fault.text}")
                _change_links(switch, fault)
                for device in (devices[rank] for rank in fault.ranks):
                    if fault.action in ("slow", "mend"):
                        device.throttle.slowdown = fault.value
                    elif not ranks.signalled:
                        device.kill(ranks)
                        if fault.action == "restart":
                            start(device)

        for device in devices:
            start(device)
        began = time.monotonic()
        os.sched_setaffinity(0, cores)
        with contextlib.suppress(PermissionError):  # it only makes the timing more exact
            policy = os.SCHED_FIFO | os.SCHED_RESET_ON_FORK
            os.sched_setscheduler(0, policy, os.sched_param(_REAL_TIME_PRIORITY))
        while (status := ranks.outcome()) is None or (
            timetable.has_restarts and not ranks.signalled and all(d.killed for d in devices)
        ):
            processes = _device_pids()
            for device in devices:
                device.check(processes)
            next_check = time.monotonic() + _CHECK_SECONDS
            while (now := time.monotonic()) < next_check:
                apply_faults(timetable.due(now - began))
                wakes = (device.throttle.act(now) for device in devices)
                if switch.run_until(
                    min(next_check, began + timetable.next_seconds, *wakes), timetable.pipe
                ):
                    apply_faults(timetable.written())
    for process in _device_pids():  # what the commands left behind holds the outputs open
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)
    for fault in timetable.faults_left:
        output.say(f"The run ended before this fault: {fault.text}")
    output.finish()
    return status


def _change_links(switch: Switch, fault: Fault) -> None:
    reason = "contact" if fault.action in ("open", "close") else "fault"
    for link in fault.links:
        if fault.action in ("cut", "close"):
            switch.down[link].add(reason)
        elif fault.action in ("mend", "open"):
            switch.down[link].discard(reason)
        if fault.action in ("slow", "mend"):
            switch.rate_caps[link] = fault.value


def _device_pids() -> list[int]:
    """The processes of all devices, which are all the others in this PID namespace."""
    return [process for process in psutil.pids() if process != os.getpid()]


class _Device:
    """One emulated device: its network namespace, its share of the cores and its memory limit."""

    def __init__(self, rank: int, member: Member, host: Host, share: CpuShare) -> None:
        self.member, self.host, self.throttle = member, host, Throttle(share)
        self._rank, self._cores, self.killed = rank, share.cores, False

    def start(
        self, ranks: RankProcesses, command: Sequence[str], count: int, faults: str
    ) -> "subprocess.Popen[bytes]":
        self.killed = False
        environment = {
            **rank_environment(self._rank, count, _MASTER_PORT),
            "LOFTNN_ADDRESSES": ",".join(map(address_of, range(count))),
            "LOFTNN_FAULTS": faults,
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
                self._rank,
                command,
                environment,
                prepare,
                stdin=subprocess.DEVNULL,
                stdout=pipe,
                stderr=pipe,
            )
        except OSError as error:
            raise InputError(f"Cannot run {command[0]!r}: {error.strerror}. Check it.") from None

    def kill(self, ranks: RankProcesses) -> None:
        self.killed = True
        for process in filter(self.host.contains, _device_pids()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        ranks.kill(self._rank)

    def check(self, processes: Sequence[int]) -> None:
        """Tells the throttle which `processes` are this device's, and kills any over its memory."""
        groups, limit = set(), self.member.memory_bytes
        for process in filter(self.host.contains, processes):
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
