"""Getting each piece its inputs and targets, from one shared batch or from the ranks' own."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from loftnn.comm.call import Call
from loftnn.errors import InputError
from loftnn.graph.inputs import Batch, copied
from loftnn.graph.samples import (
    concatenated,
    handle_for,
    is_handle,
    is_sequence,
    rows_of,
    unwrapped,
)
from loftnn.planning.pieces import Pieces, Sources, overlaps, shared_rows
from loftnn.planning.schedule import Instruction
from loftnn.runtime.outputs import receive_nest, send_nest
from loftnn.runtime.programs import Program
from loftnn.runtime.work import GlobalBatch
from loftnn.trees import map_tensors


class Feed:
    """Gives the pieces of inputs or of targets, where every rank has the `whole` batch."""

    def __init__(self, call: Call, whole: Batch) -> None:
        self._call, self._whole = call, whole

    def piece(self, forward: Instruction, only: Collection[int] | None = None) -> Batch:
        """The rows for that forward pass. With `only`, the other tensors have no values."""
        return self._whole.piece(forward.rows, self._call.device, only)


class LocalFeed(Feed):
    """Gives pieces from the ranks' `own` samples. Of `whole`, only the shapes count."""

    def __init__(
        self, call: Call, name: str, whole: Batch, own: Batch | None, sources: Sources
    ) -> None:
        super().__init__(call, whole)
        self._own, self._name, self._sources = own, name, sources
        self._offsets, taken = [], 0
        for by_rank in sources:
            rows = by_rank.get(call.rank, range(0))
            self._offsets.append(taken - rows.start)
            taken += len(rows)

    def send(self, pieces: Pieces, read: Sequence[Collection[int]]) -> None:
        """Sends this rank's rows to their readers. `read` has the tensors that each stage needs."""
        for microbatch, stages in enumerate(pieces if self._own else ()):
            for stage, (readers, places) in enumerate(zip(stages, read, strict=True)):
                routes = overlaps(self._sources[microbatch], readers) if places else ()
                for source, reader, rows in routes:
                    if source == self._call.rank != reader:
                        tensors = self._own_rows(microbatch, rows, places)
                        send_nest(self._call, reader, self._tag(stage, rows), tensors)

    def piece(self, forward: Instruction, only: Collection[int] | None = None) -> Batch:
        call, batched = self._call, self._whole.batched_tensors
        microbatch, rows = forward.microbatch, forward.rows
        places = range(len(batched)) if only is None else only
        parts = [
            self._own_rows(microbatch, common, places)
            if source == call.rank
            else receive_nest(call, source, self._tag(forward.stage, common))
            for source, own in self._sources[microbatch].items()
            if places and (common := shared_rows(own, rows))
        ]
        piece = self._whole.piece(rows, call.device, ())
        tensors = piece.tensors
        for place, found in zip(sorted(places), zip(*parts, strict=True), strict=True):
            moved = [map_tensors(lambda x: x.to(call.device), value) for value in found]
            if not batched[place] and not all(torch.equal(moved[0], other) for other in moved[1:]):
                raise InputError(
                    f"The {self._name} hold a tensor of shape {list(moved[0].shape)} that has no "
                    "rows, and differs between ranks. Give it one row for each sample."
                )
            joined = concatenated(moved) if batched[place] else moved[0].clone()
            tensors[place] = (
                copied(handle_for(joined), call.device) if is_sequence(joined) else joined
            )
        return piece.with_tensors(tensors)

    def _tag(self, stage: int, rows: range) -> str:
        return f"{self._name} from row {rows.start} for stage {stage}"

    def _own_rows(self, microbatch: int, rows: range, places: Collection[int]) -> list[Any]:
        assert self._own is not None
        start, batched = rows.start + self._offsets[microbatch], self._whole.batched_tensors
        values = [unwrapped(x) if is_handle(x) else x.detach() for x in self._own.tensors]
        own = range(start, start + len(rows))
        return [rows_of(values[n], own) if batched[n] else values[n] for n in sorted(places)]


def feeds_for(
    call: Call, program: Program, batch: GlobalBatch, sources: Sources, pieces: Pieces
) -> Sequence[Feed]:
    """The feed of the inputs, and that of the targets if there are any. Every rank calls this."""
    if not batch.local:
        return [Feed(call, whole) for whole in (batch.inputs, batch.targets) if whole]
    stages, partition = range(len(program.plan.stages)), program.partition
    feeds = [LocalFeed(call, "inputs", batch.inputs, batch.local.inputs, sources)]
    everything = range(len(batch.inputs.tensors))
    feeds[0].send(
        pieces, [partition.code(n).inputs_read if partition else everything for n in stages]
    )
    if batch.targets:
        feeds.append(LocalFeed(call, "targets", batch.targets, batch.local.targets, sources))
        feeds[1].send(pieces, [*([()] * stages[-1]), range(len(batch.targets.tensors))])
    return feeds
