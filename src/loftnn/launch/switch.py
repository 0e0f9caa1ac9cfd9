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
    """The IP address of a rank's emulated host."""
    return f"10.77.0.{rank + 1}"


class Switch:
    """Forwards packets between the hosts' TUN devices, at each link's rate and with its delay.

    A link drops all packets while `down` has a reason for it, and `rate_caps` slows it.
    """

    def __init__(self, cluster: Cluster, tun_fds: Sequence[int]) -> None:
        self._tun_fds = list(tun_fds)
        self._links = {
            (tun_fds[a], socket.inet_aton(address_of(b))): (
                (a, b),
                (a, b) if cluster.media[a, b] == OWN_MEDIUM else int(cluster.media[a, b]),
                float(cluster.bytes_per_second[a, b]),
                float(cluster.delay_seconds[a, b]),
            )
            for a, b in itertools.permutations(range(len(tun_fds)), 2)
        }
        self.down: dict[tuple[int, int], set[str]] = defaultdict(set)  # with the reasons
        self.rate_caps: dict[tuple[int, int], float] = {}
        self._free_at: dict[object, float] = defaultdict(float)
        self._in_flight: list[tuple[float, int, int, bytes]] = []
        self._numbers = itertools.count()

    def run_until(self, deadline: float, wake_fd: int) -> bool:
        """Forwards packets until `deadline`, by `time.monotonic`.

        It returns True early if `wake_fd` becomes readable.
        """
        in_flight = self._in_flight
        while (now := time.monotonic()) < deadline:
            wake = min(deadline, in_flight[0][0]) if in_flight else deadline
            for tun_fd in select.select([*self._tun_fds, wake_fd], [], [], max(0.0, wake - now))[0]:
                if tun_fd == wake_fd:
                    return True
                with contextlib.suppress(BlockingIOError):
                    for _ in range(_BURST_PACKETS):
                        self._accept(tun_fd, os.read(tun_fd, _LONGEST_PACKET_BYTES))
            due = time.monotonic() + _EARLY_SECONDS
            while in_flight and in_flight[0][0] <= due:
                _, _, tun_fd, packet = heapq.heappop(in_flight)
                with contextlib.suppress(OSError):  # a network may lose a packet
                    os.write(tun_fd, packet)
        return False

    def _accept(self, tun_fd: int, packet: bytes) -> None:
        if not (link := self._links.get((tun_fd, packet[_DESTINATION]))):
            return
        pair, medium, rate, delay = link
        if self.down.get(pair):
            return
        exit_fd, rate = self._tun_fds[pair[1]], min(rate, self.rate_caps.get(pair, rate))
        now = time.monotonic()
        start = max(now, self._free_at[medium])
        if _is_acknowledgement(packet):
            # Behind the other direction's data they would arrive in bursts, and idle the link. A
            # real sender's own queue is too short for that.
            self._free_at[medium] = start + (seconds := _ACKNOWLEDGEMENT_BYTES / rate)
            return self._send(now + seconds + delay, exit_fd, packet)
        if start - now > max(_QUEUE_SECONDS + delay, _LEAST_QUEUE_BYTES / rate):
            return
        (segment_bytes,) = _OFFLOAD_HEADER.unpack_from(packet)
        payload = len(packet) - _OFFLOAD_HEADER.size - _TCP_IP_BYTES
        segments = math.ceil(payload / segment_bytes) if segment_bytes else 1
        end = start + (payload + segments * (_TCP_IP_BYTES + _ETHERNET_BYTES)) / rate
        self._free_at[medium] = end
        self._send(end + delay, exit_fd, packet)

    def _send(self, arrival: float, tun_fd: int, packet: bytes) -> None:
        heapq.heappush(self._in_flight, (arrival, next(self._numbers), tun_fd, packet))


def _is_acknowledgement(packet: bytes) -> bool:
    """Whether a packet is a TCP acknowledgement over IPv4, with no data and no other flag."""
    ip = packet[_OFFLOAD_HEADER.size : _OFFLOAD_HEADER.size + 100]
    if not (40 <= len(ip) < 100 and ip[0] == 0x45 and ip[9] == socket.IPPROTO_TCP):
        return False
    return ip[33] == 0x10 and len(ip) == 20 + 4 * (ip[32] >> 4)
