"""What happens to an emulated cluster, and when: contact windows, and faults."""

import contextlib
import heapq
import itertools
import math
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from loftnn.cluster import Cluster
from loftnn.contact import Contact
from loftnn.errors import InputError
from loftnn.launch.faults import Fault, parse

TimedFault = tuple[float, Fault]


class FaultSchedule(contextlib.ExitStack):
    """The faults and the contact windows of an emulated run, in the order of their times.

    Contact windows run `time_scale` times as fast. A line that is written to the named pipe at
    `path` is a fault that happens at once.
    """

    def __init__(self, cluster: Cluster, faults: Sequence[TimedFault], time_scale: float) -> None:
        super().__init__()
        self._cluster, self._unread = cluster, b""
        windows = (_contact_events(cluster, contact, time_scale) for contact in cluster.contacts)
        ordered = sorted(faults, key=lambda timed: timed[0])
        self.faults_left = [fault for _, fault in ordered]
        self._upcoming = heapq.merge(*windows, ordered, key=lambda timed: timed[0])
        self._next = next(self._upcoming, None)
        self.path = Path(self.enter_context(tempfile.TemporaryDirectory())) / "faults"
        os.mkfifo(self.path, 0o600)
        self.pipe = os.open(self.path, os.O_RDWR | os.O_NONBLOCK)
        self.callback(os.close, self.pipe)

    @property
    def next_seconds(self) -> float:
        return self._next[0] if self._next else math.inf

    @property
    def has_restarts(self) -> bool:
        return any(fault.action == "restart" for fault in self.faults_left)

    def due(self, seconds: float) -> Iterator[Fault]:
        """Yields and removes the events up to that many seconds from the start."""
        while self._next and self._next[0] <= seconds:
            fault, self._next = self._next[1], next(self._upcoming, None)
            self.faults_left = [other for other in self.faults_left if other is not fault]
            yield fault

    def written(self) -> Iterator[Fault]:
        """Yields the faults that have been written to the pipe since the last call."""
        with contextlib.suppress(BlockingIOError):
            *lines, self._unread = (self._unread + os.read(self.pipe, 1 << 16)).split(b"\n")
            for line in filter(bytes.strip, lines):
                try:
                    yield parse(line.decode(errors="replace"), self._cluster)
                except InputError as error:
                    print(f"loftnn: error: {error}", file=sys.stderr)


def _contact_events(cluster: Cluster, contact: Contact, time_scale: float) -> Iterator[TimedFault]:
    pairs = itertools.permutations(range(len(cluster.members)), 2)
    links = tuple(pair for pair in pairs if cluster.contact(*pair) is contact)
    names = " and ".join(cluster.members[rank].name for rank in links[0]) if links else ""
    yield 0.0, Fault("", "close", links=links)
    for start, end in contact.windows() if links else ():
        yield start / time_scale, Fault(f"{names} are in contact", "open", links=links)
        yield end / time_scale, Fault(f"{names} are out of contact", "close", links=links)
