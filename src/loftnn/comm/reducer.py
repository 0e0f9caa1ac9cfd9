"""Summing gradients over replicas, in buckets, while backward still runs."""

import contextlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from loftnn.comm.collectives import all_reduce
from loftnn.comm.transport import Call
from loftnn.comm.workers import Workers
from loftnn.errors import LoftError

BUCKET_BYTES = 4 << 20
_CONCURRENT_BUCKETS = 4  # one bucket's transfer hides another's link delay


@dataclass
class _Bucket:
    parameters: list[Tensor] = field(default_factory=list)
    size_bytes: int = 0


def _into_buckets(parameters: Iterable[Tensor]) -> list[_Bucket]:
    buckets: list[_Bucket] = []
    filling: dict[torch.dtype, _Bucket] = {}
    for parameter in parameters:
        bucket = filling.setdefault(parameter.dtype, _Bucket())
        bucket.parameters.append(parameter)
        bucket.size_bytes += parameter.nbytes
        if bucket.size_bytes >= BUCKET_BYTES:
            buckets.append(filling.pop(parameter.dtype))
    return [*buckets, *filling.values()]


class Reduction:
    """One sum of `.grad`, times `scale`, over `ranks`.

    Every rank gives the same parameters, in the order in which their gradients get ready. A
    gradient that no rank has stays None.
    """

    def __init__(
        self, call: Call, ranks: Sequence[int], parameters: Sequence[Tensor], scale: float = 1.0
    ) -> None:
        self._call, self._ranks, self._scale = call, ranks, scale
        self._buckets = _into_buckets(parameters)
        self._ready: set[int] = set()
        self._started: list[Future[Tensor]] = []
        self._pool = Workers(_CONCURRENT_BUCKETS, "loftnn-reduce")

    def ready(self, parameter: Tensor) -> None:
        """Tells that this rank will add no more to the parameter's gradient."""
        self._ready.add(id(parameter))
        for bucket in self._buckets[len(self._started) :]:  # the same order on every rank
            if not all(id(member) in self._ready for member in reversed(bucket.parameters)):
                break
            self._start(bucket)

    def finish(self) -> None:
        """Waits for the sums, and puts them into `.grad`."""
        for bucket in self._buckets[len(self._started) :]:
            self._start(bucket)
        self._pool.close()
        for bucket, summing in zip(self._buckets, self._started, strict=True):
            views, flags = _views(summing.result(), bucket)
            for parameter, view, (dense, sparse) in zip(
                bucket.parameters, views, flags.tolist(), strict=True
            ):
                if parameter.grad is not None:
                    raise LoftError(
                        "A parameter got a second gradient in one backward pass, after its first "
                        "was sent. Use torch.utils.checkpoint with use_reentrant=False."
                    )
                if dense and not parameter.is_contiguous():
                    # Fused optimizers need a gradient that is laid out like its parameter.
                    parameter.grad = torch.empty_like(parameter).copy_(view)
                elif dense or sparse:
                    parameter.grad = view if dense else view.to_sparse(1)

    def _start(self, bucket: _Bucket) -> None:
        first = bucket.parameters[0]
        flat = first.new_empty(sum(member.numel() + 2 for member in bucket.parameters))
        views, flags = _views(flat, bucket)
        kinds = []
        for parameter, view in zip(bucket.parameters, views, strict=True):
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                view.zero_()
                kinds.append((0, 0))
            else:
                torch.mul(gradient.detach().to_dense(), self._scale, out=view)
                kinds.append((0, 1) if gradient.is_sparse else (1, 0))
        flags.copy_(torch.tensor(kinds))
        tag = f"gradient bucket {len(self._started)}"
        stream = torch.cuda.current_stream(flat.device) if flat.is_cuda else None
        self._started.append(self._pool.submit(_sum, self._call, self._ranks, tag, flat, stream))


def _sum(call: Call, ranks: Sequence[int], tag: str, flat: Tensor, stream: Any) -> Tensor:
    # On the stream that filled the bucket, and not on this thread's.
    with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
        all_reduce(call, ranks, tag, flat)
    return flat


def _views(flat: Tensor, bucket: _Bucket) -> tuple[list[Tensor], Tensor]:
    """A view for each gradient, and two flags for each: some rank has it dense, or sparse."""
    sizes = [parameter.numel() for parameter in bucket.parameters]
    *parts, flags = flat.split([*sizes, 2 * len(sizes)])
    views = [
        part.view(parameter.shape).data
        for part, parameter in zip(parts, bucket.parameters, strict=True)
    ]
    return views, flags.view(-1, 2)
