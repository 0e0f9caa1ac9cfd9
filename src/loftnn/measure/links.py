"""Measuring the rate and the delay of the links between ranks."""

import time
from collections.abc import Iterator

import numpy as np
import torch

from loftnn.cluster import Array
from loftnn.comm.transport import Call

_LONG_ENOUGH_SECONDS = 0.08
_SMALLEST_BYTES, _LARGEST_BYTES = 8 << 10, 8 << 20


def probe_links(call: Call) -> tuple[Array, Array]:
    """Every rank calls this, and gets bytes a second and delays, indexed [sender, receiver]."""
    count = len(call.transport.ranks)
    found = []
    for peer in _partners(call.rank, count):
        for sender in sorted((call.rank, peer)):
            if sender == call.rank:
                found.append((peer, *_measure(call, peer)))
            else:
                _serve(call, peer)
    rates, delays = np.full((count, count), np.inf), np.zeros((count, count))
    for sender, entries in enumerate(call.exchange(found)):
        for receiver, rate, delay in entries:
            rates[sender, receiver], delays[sender, receiver] = rate, delay
    return rates, delays


def _partners(rank: int, count: int) -> Iterator[int]:
    """A round-robin tournament, so that a rank is in one probe at a time."""
    for round_number in range(count):
        if (peer := (round_number - rank) % count) != rank:
            yield peer


def _measure(call: Call, peer: int) -> tuple[float, float]:
    call.receive(peer, "ready to be probed")
    sent = 0

    def seconds_for(size_bytes: int, last: bool = False) -> float:
        nonlocal sent
        payload = torch.zeros(size_bytes, dtype=torch.uint8, device=call.transport.device)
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
    seconds = seconds_for(size, last=True) - round_trip
    return size / max(seconds, 1e-6), round_trip / 2


def _serve(call: Call, peer: int) -> None:
    call.send(peer, "ready to be probed", [])
    number, last = 0, False
    while not last:
        last, _ = call.receive(peer, f"probe {number}")
        call.send(peer, f"echo {number}", [])
        number += 1
