"""Measuring the rate and the delay of the links between ranks."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from loftnn.cluster import Array, Member, dedicated_links
from loftnn.comm.call import Call
from loftnn.comm.codecs import size_ratio
from loftnn.measure.codecs import measure_exact_coding
from loftnn.planning.network import Codings, Network

_LOCAL_BYTES_PER_SECOND = 1e9
_LONG_ENOUGH_SECONDS = 0.08
_SMALLEST_BYTES, _LARGEST_BYTES = 8 << 10, 8 << 20


def probe_links(call: Call) -> tuple[Array, Array]:
    """Measures bytes a second and delays in seconds, both indexed [sender, receiver].

    Every rank calls this, and gets the same tables.
    """
    count, found, call.coded_peers = len(call.ranks), list[Any](), ()
    for pair in probed_pairs(count):
        for sender, receiver in (pair, pair[::-1]):
            if sender == call.rank:
                found.append((receiver, *_measure(call, receiver)))
            elif receiver == call.rank:
                _serve(call, sender)
    return complete_link_tables(call.exchange(found))


def network_for(call: Call, probes: bool) -> Network:
    """The `Network` on which to choose routes and exact coding. Every rank calls this.

    It `probes` the links only if the ranks are on several hosts.
    """
    hosts = call.connections.hosts
    delays = np.zeros((len(hosts), len(hosts)))
    rates, codings = np.full_like(delays, _LOCAL_BYTES_PER_SECOND), None
    if probes and len(set(hosts)) > 1:
        rates, delays = probe_links(call)
        seconds = call.exchange(measure_exact_coding())
        codings = Codings.of([1.0, size_ratio(None, torch.float32, coded=True)], seconds)
    return Network(dedicated_links(list(map(Member, hosts)), rates, delays), codings)


def probed_pairs(count: int) -> Iterator[tuple[int, int]]:
    """The pairs to probe: all for up to 6 ranks, and beyond that O(log n) for each rank.

    They come in rounds in which no rank occurs twice, and every rank keeps to this order.
    """
    for distance in (1, 2, 3, 4, 5, *(2**power for power in range(3, count.bit_length()))):
        for turn in range(2):
            for rank in range(count - distance):
                if rank // distance % 2 == turn:
                    yield rank, rank + distance


def complete_link_tables(measured: Sequence[Sequence[Sequence[Any]]]) -> tuple[Array, Array]:
    """Builds full tables of rates and delays from each sender's (receiver, rate, delay) entries.

    Sites form a tree, so a pair that was not probed is taken to be as good as the worst link on the
    best path between the two.
    """
    count = len(measured)
    tables = np.full((2, count, count), np.inf)  # seconds a byte, and delay
    for sender, entries in enumerate(measured):
        tables[:, sender, sender] = 0
        for receiver, rate, delay in entries:
            tables[:, sender, receiver] = 1 / rate, delay
    best = tables.copy()
    for via in range(count):
        np.minimum(best, np.maximum(best[:, :, via, None], best[:, None, via]), out=best)
    per_byte, delays = np.where(np.isinf(tables), best, tables)
    with np.errstate(divide="ignore"):
        return 1 / per_byte, delays


def _measure(call: Call, peer: int) -> tuple[float, float]:
    call.receive(peer, "ready to be probed")
    sent = 0

    def seconds_for(size_bytes: int, last: bool = False) -> float:
        nonlocal sent
        payload = torch.zeros(size_bytes, dtype=torch.uint8, device=call.device)
        start = time.perf_counter()
        call.send(peer, f"probe {sent}", [last, payload])
        call.receive(peer, f"echo {sent}")
        sent += 1
        return time.perf_counter() - start

    round_trip = min(seconds_for(0) for _ in range(3))
    # Growing sizes keep the probe short on a slow link, and open TCP's window on a long one.
    size, wanted = _SMALLEST_BYTES, max(_LONG_ENOUGH_SECONDS, 2 * round_trip)
    while (seconds := seconds_for(size) - round_trip) < wanted and size < _LARGEST_BYTES:
        size *= 4 if seconds < wanted / 4 and 4 * size <= _LARGEST_BYTES else 2
    seconds = min(seconds, seconds_for(size, last=True) - round_trip)  # a packet may get lost
    return size / max(seconds, 1e-6), round_trip / 2


def _serve(call: Call, peer: int) -> None:
    call.send(peer, "ready to be probed", [])
    number, last = 0, False
    while not last:
        last, _ = call.receive(peer, f"probe {number}")
        call.send(peer, f"echo {number}", [])
        number += 1
