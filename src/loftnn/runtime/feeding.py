"""Getting each piece its inputs and targets, from one shared batch or from the ranks' own."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from loftnn.comm.call import Call
from loftnn.errors import InputError
from loftnn.graph.inputs import Batch
from loftnn.planning.pieces import Pieces, Sources, overlaps, shared_rows


@dataclass(frozen=True)
class Local:
    """How many rows each rank with data has, and this rank's own."""

    counts: tuple[tuple[int, int], ...]
    inputs: Batch | None
    targets: Batch | None


class Feed:
    """Of inputs or of targets. Every rank has the `whole` batch."""

    def __init__(self, call: Call, whole: Batch) -> None:
        self._call, self._whole = call, whole

    def piece(self, microbatch: int, rows: range, only: Collection[int] | None = None) -> Batch:
        return self._whole.piece(rows, self._call.transport.device, only)


class LocalFeed(Feed):
    """Of `whole`, only the shapes count. Making one sends this rank's rows to where they are read:
    for each stage, `read` has the places of the tensors that it needs."""

    def __init__(
        self,
        call: Call,
        whole: Batch,
        own: Batch | None,
        name: str,
        sources: Sources,
        pieces: Pieces,
        read: Sequence[Collection[int]],
    ) -> None:
        super().__init__(call, whole)
        self._own, self._name, self._sources = own, name, sources
        self._offsets, taken = [], 0
        for holders in sources:
            rows = holders.get(call.rank, range(0))
            self._offsets.append(taken - rows.start)
            taken += len(rows)
        for microbatch, stages in enumerate(pieces if own else ()):
            for readers, places in zip(stages, read, strict=True):
                for holder, reader, rows in (
                    overlaps(sources[microbatch], readers) if places else ()
                ):
                    if holder == call.rank != reader:
                        tensors = self._own_rows(microbatch, rows, places)
                        call.send(reader, f"{name} from row {rows.start}", tensors)

    def piece(self, microbatch: int, rows: range, only: Collection[int] | None = None) -> Batch:
        call, batched = self._call, self._whole.batched_tensors
        places = range(len(batched)) if only is None else only
        parts = [
            self._own_rows(microbatch, common, places)
            if holder == call.rank
            else call.receive(holder, f"{self._name} from row {common.start}")
            for holder, own in self._sources[microbatch].items()
            if places and (common := shared_rows(own, rows))
        ]
        piece = self._whole.piece(rows, call.transport.device, ())
        tensors = piece.tensors
        for place, found in zip(sorted(places), zip(*parts, strict=True), strict=True):
            moved = [tensor.to(call.transport.device) for tensor in found]
            if not batched[place] and not all(torch.equal(moved[0], other) for other in moved[1:]):
                raise InputError(
                    f"The {self._name} hold a tensor of shape {list(moved[0].shape)} that has no "
                    "rows, and differs between ranks. Give it one row for each sample."
                )
            tensors[place] = torch.cat(moved) if batched[place] else moved[0].clone()
        return piece.with_tensors(tensors)

    def _own_rows(self, microbatch: int, rows: range, places: Collection[int]) -> list[Tensor]:
        assert self._own is not None
        start, batched = rows.start + self._offsets[microbatch], self._whole.batched_tensors
        tensors = [tensor.detach() for tensor in self._own.tensors]
        return [
            tensors[n][start : start + len(rows)] if batched[n] else tensors[n]
            for n in sorted(places)
        ]
