"""The network of an emulated cluster: it holds each packet for as long as its link would.

This runs in user space, since `tc netem` is missing from many kernels. It is cheap all the same,
because a packet carries up to 64 KiB.
"""

import contextlib
import heapq
import itertools
import math
import os
import select
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Sequence

from loftnn.cluster import OWN_MEDIUM, Cluster

_OFFLOAD_HEADER = struct.Struct("4xH4x")  # of which only the size of a segment matters
_DESTINATION = slice(_OFFLOAD_HEADER.size + 16, _OFFLOAD_HEADER.size + 20)
_LONGEST_PACKET_BYTES = 66_000
_TCP_IP_BYTES, _ETHERNET_BYTES = 52, 14  # on each segment
_ACKNOWLEDGEMENT_BYTES = _TCP_IP_BYTES + _ETHERNET_BYTES
_QUEUE_SECONDS, _LEAST_QUEUE_BYTES = 0.1, 256 << 10
_EARLY_SECONDS = 2e-4  # sleeping for less than this would take longer
_BURST_PACKETS = 16


def address_of(rank: int) -> str:
    return f"10.77.0.{rank + 1}"


class Switch:
    def __init__(self, cluster: Cluster, ports: Sequence[int]) -> None:
        self._ports = list(ports)
        self._links = {
            (ports[a], socket.inet_aton(address_of(b))): (
                (a, b),
                (a, b) if cluster.media[a, b] == OWN_MEDIUM else int(cluster.media[a, b]),
                float(cluster.bytes_per_second[a, b]),
                float(cluster.delay_seconds[a, b]),
            )
            for a, b in itertools.permutations(range(len(ports)), 2)
        }
        self.down: dict[tuple[int, int], set[str]] = defaultdict(set)  # with the reasons
        self.most_rates: dict[tuple[int, int], float] = {}
        self._free_at: dict[object, float] = defaultdict(float)
        self._under_way: list[tuple[float, int, int, bytes]] = []
        self._numbers = itertools.count()

    def run_until(self, deadline: float, alarm: int) -> bool:
        """By `time.monotonic`. It ends early, with True, when the file `alarm` can be read."""
        under_way = self._under_way
        while (now := time.monotonic()) < deadline:
            wake = min(deadline, under_way[0][0]) if under_way else deadline
            for port in select.select([*self._ports, alarm], [], [], max(0.0, wake - now))[0]:
                if port == alarm:
                    return True
                with contextlib.suppress(BlockingIOError):
                    for _ in range(_BURST_PACKETS):
                        self._accept(port, os.read(port, _LONGEST_PACKET_BYTES))
            due = time.monotonic() + _EARLY_SECONDS
            while under_way and under_way[0][0] <= due:
                _, _, port, packet = heapq.heappop(under_way)
                with contextlib.suppress(OSError):  # a network may lose a packet
                    os.write(port, packet)
        return False

    def _accept(self, port: int, packet: bytes) -> None:
        if not (link := self._links.get((port, packet[_DESTINATION]))):
            return
        pair, medium, rate, delay = link
        if self.down.get(pair):
            return
        exit_port, rate = self._ports[pair[1]], min(rate, self.most_rates.get(pair, rate))
        now = time.monotonic()
        start = max(now, self._free_at[medium])
        if _is_acknowledgement(packet):
            # Behind the other direction's data they would arrive in bursts, and idle the link. A
            # real sender's own queue is too short for that.
            self._free_at[medium] = start + (seconds := _ACKNOWLEDGEMENT_BYTES / rate)
            return self._send(now + seconds + delay, exit_port, packet)
        if start - now > max(_QUEUE_SECONDS + delay, _LEAST_QUEUE_BYTES / rate):
            return
        (segment_bytes,) = _OFFLOAD_HEADER.unpack_from(packet)
        payload = len(packet) - _OFFLOAD_HEADER.size - _TCP_IP_BYTES
        segments = math.ceil(payload / segment_bytes) if segment_bytes else 1
        end = start + (payload + segments * (_TCP_IP_BYTES + _ETHERNET_BYTES)) / rate
        self._free_at[medium] = end
        self._send(end + delay, exit_port, packet)

    def _send(self, arrival: float, port: int, packet: bytes) -> None:
        heapq.heappush(self._under_way, (arrival, next(self._numbers), port, packet))


def _is_acknowledgement(packet: bytes) -> bool:
    """A TCP segment over IPv4 with no data and no other flag."""
    ip = packet[_OFFLOAD_HEADER.size : _OFFLOAD_HEADER.size + 100]
    if not (40 <= len(ip) < 100 and ip[0] == 0x45 and ip[9] == socket.IPPROTO_TCP):
        return False
    return ip[33] == 0x10 and len(ip) == 20 + 4 * (ip[32] >> 4)
