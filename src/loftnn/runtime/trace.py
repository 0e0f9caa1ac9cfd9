"""Recording real steps on all ranks, and merging the records onto one clock."""

import contextlib
import json
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loftnn.comm.call import Call
from loftnn.comm.recorder import Recorder
from loftnn.comm.transport import Transport
from loftnn.errors import InputError
from loftnn.files import PathLike, write_text
from loftnn.planning.schedule import COMPUTING, WAITS_FOR, Instruction, Op
from loftnn.planning.simulator import Simulation, Span
from loftnn.serialization import from_json, to_json
from loftnn.units import format_bytes, format_seconds, format_table

FORMAT_VERSION = 1
MOST_STEPS = 100

_WAITING = {*WAITS_FOR, Op.REDUCE, Op.COMMIT}
_PINGS = 5


class Transfer(NamedTuple):
    """A message, from when its link had delivered the ones before it until it arrived."""

    sender: int
    receiver: int
    tag: str
    size_bytes: int
    start_seconds: float
    end_seconds: float


@dataclass
class Trace:
    """The recorded steps of all ranks. Every rank's is filled when its `with` block ends."""

    names: Sequence[str]
    predicted: Simulation | None
    spans: list[Span] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    steps: list[tuple[float, float]] = field(default_factory=list)  # of the first stage

    @property
    def summary(self) -> str:
        """A table of where each rank's time and bytes went, as means over the steps."""
        count = len(self.checked_steps())
        rows = []
        for rank, name in enumerate(self.names):
            own = [span for span in self.spans if span.rank == rank]
            seconds = [
                sum(s.seconds for s in own if s.instruction.op in ops)
                for ops in (COMPUTING, _WAITING, set(Op) - COMPUTING - _WAITING)
            ]
            sizes = [sum(t.size_bytes for t in self.transfers if t[end] == rank) for end in (0, 1)]
            times = (format_seconds(total / count) for total in seconds)
            rows.append([str(rank), name, *times, *(format_bytes(n / count) for n in sizes)])
        step = format_seconds(sum(end - start for start, end in self.steps) / count)
        line = f"A step took {step}, as the mean of {count}."
        if self.predicted:
            line += f" Predicted: {format_seconds(self.predicted.step_seconds)}."
        headings = ["Rank", "Name", "Computing", "Waiting", "Packing", "Sent", "Received"]
        return f"{format_table(headings, rows)}\n{line}"

    def save(self, path: PathLike) -> None:
        """Writes a file in Chrome's trace format, which Perfetto opens."""
        self.checked_steps()

        def named(kind: str, rank: int, track: int, name: str) -> dict[str, Any]:
            return {"ph": "M", "name": kind, "pid": rank, "tid": track, "args": {"name": name}}

        def lasting(name: str, rank: int, track: int, start: float, end: float) -> dict[str, Any]:
            first, last = round(1e6 * start), round(1e6 * end)
            return {
                "ph": "X",
                "name": name,
                "pid": rank,
                "tid": track,
                "ts": first,
                "dur": last - first,
            }

        events = []
        for rank, name in enumerate(self.names):
            events += [named("process_name", rank, 0, name), named("thread_name", rank, 0, "steps")]
        for sender, receiver in {transfer[:2] for transfer in self.transfers}:
            events.append(named("thread_name", sender, 1 + receiver, f"to {self.names[receiver]}"))
        for rank, (op, microbatch, rows, peer, stage, _), start, end in self.spans:
            name = op.name.lower().replace("_", " ") + (f" {microbatch}" if microbatch >= 0 else "")
            details = {"rows": len(rows)}
            details |= {key: n for key, n in (("stage", stage), ("peer", peer)) if n >= 0}
            events.append({**lasting(name, rank, 0, start, end), "args": details})
        for sender, receiver, tag, size, start, end in self.transfers:
            events.append(
                {**lasting(tag, sender, 1 + receiver, start, end), "args": {"bytes": size}}
            )
        write_text(path, json.dumps({"traceEvents": events, "format_version": FORMAT_VERSION}))

    def checked_steps(self) -> list[tuple[float, float]]:
        if not self.steps:
            raise InputError(
                "The trace has no steps. Call trainer.step inside `with trainer.tracing()`, and "
                "read the trace after that block."
            )
        return self.steps


@contextlib.contextmanager
def recorded(recorder: Recorder | None, instruction: Instruction) -> Iterator[None]:
    """Notes the time that the block takes, if a trace is under way."""
    start = recorder.now() if recorder else 0.0
    yield
    if recorder:
        recorder.spans.append((instruction, start, recorder.now()))


class Tracer:
    """Records this rank's part of the first `MOST_STEPS` steps."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self._recorder = transport, Recorder(transport.device)
        self._steps: list[tuple[float, float]] = []

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        if len(self._steps) == MOST_STEPS:
            warnings.warn(f"A trace holds its first {MOST_STEPS} steps only.", stacklevel=2)
            yield
            return
        self._transport.recorder, start = self._recorder, self._recorder.now()
        try:
            yield
            self._steps.append((start, self._recorder.now()))
        finally:
            self._transport.recorder = None

    def merge(self, call: Call, into: Trace, lead: int) -> None:
        """Every rank calls this to fill `into`. A step lasts as long as rank `lead` saw it."""
        recorder, classes = self._recorder, (Instruction, Op, range)
        own = [_clock_offset(call), recorder.spans, recorder.sent, recorder.received, self._steps]
        found = from_json(call.exchange(to_json(own, classes=classes)), classes=classes)
        offsets, all_spans, all_sent, all_received, all_steps = zip(*found, strict=True)
        if not all_steps[lead]:
            return
        first = min(
            own[0][0] + offset for own, offset in zip(all_steps, offsets, strict=True) if own
        )
        shifts = [offset - first for offset in offsets]
        into.steps += [(start + shifts[lead], end + shifts[lead]) for start, end in all_steps[lead]]
        arrivals = {
            (sender, rank, number, tag): seconds + shifts[rank]
            for rank, entries in enumerate(all_received)
            for sender, number, tag, seconds in entries
        }
        for rank, shift in enumerate(shifts):
            into.spans += [Span(rank, what, a + shift, b + shift) for what, a, b in all_spans[rank]]
            free: dict[int, float] = defaultdict(lambda: -float("inf"))
            for peer, number, tag, size, seconds in all_sent[rank]:
                start = max(seconds + shift, free[peer])
                free[peer] = max(start, arrivals.get((rank, peer, number, tag), start))
                into.transfers.append(Transfer(rank, peer, tag, size, start, free[peer]))


def _clock_offset(call: Call) -> float:
    """The lowest rank's time minus this one's, by the quickest round trip (Cristian, 1989)."""
    lowest, *others = call.ranks
    if call.rank == lowest:
        for peer in others:
            for ping in range(_PINGS):
                call.receive(peer, f"ping {ping}")
                call.send(peer, f"clock {ping}", [time.perf_counter()])
        return 0.0
    trips = []
    for ping in range(_PINGS):
        start = time.perf_counter()
        call.send(lowest, f"ping {ping}", [])
        (there,), end = call.receive(lowest, f"clock {ping}"), time.perf_counter()
        trips.append((end - start, there - (start + end) / 2))
    return float(min(trips)[1])
