"""Summing gradients over replicas, in buckets, while backward still runs."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from loftnn import accelerator
from loftnn.comm.all_reduce import Route, all_reduce
from loftnn.comm.call import Call
from loftnn.comm.low_rank import is_narrow, matrices_of
from loftnn.comm.summand import Summand
from loftnn.errors import LoftError
from loftnn.net.packing import view_in_order
from loftnn.net.workers import Workers
from loftnn.plan import BUCKET_BYTES

_CONCURRENT_CHUNKS = 6  # one chunk's transfer hides another's link delay


class Replicas:
    """A group that sums its gradients again and again, and what it keeps between the sums.

    With `channels_last`, four-dimensional gradients travel in that layout. With a `group`, its
    backend does the sums, in the place of the route.
    """

    def __init__(
        self,
        ranks: Sequence[int],
        route: Route,
        codec: str | None = None,
        *,
        channels_last: bool = False,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.group, self._backend_broken, self.used_backend = group, False, False
        self.route, self.codec, self.channels_last = route, codec, channels_last
        self.ranks = ranks
        self.workers = Workers(_CONCURRENT_CHUNKS, "loftnn-reduce")
        # What compression has held back of each parameter's gradients: in the calls that have
        # succeeded, and in the present one.
        self.residuals: dict[Tensor, Tensor] = {}
        self.new_residuals: dict[Tensor, Tensor] = {}

    def residual_to_send(self, parameter: Tensor) -> Tensor | None:
        """Only that of "sparse" is worth the memory that it takes to outlast a failed call."""
        if self.codec == "sparse":
            return self.residuals.get(parameter)
        return self.residuals.pop(parameter, None)

    @contextlib.contextmanager
    def forgetting_on_error(self) -> Iterator[None]:
        """Drops the residuals of a failed call, since they hold gradients that do not count."""
        try:
            yield
            self.residuals.update(self.new_residuals)
        except BaseException:
            self._backend_broken |= self.used_backend
            raise
        finally:
            self.new_residuals = {}
        self.used_backend = False

    def check(self) -> None:
        """Raises if a failed call has left a sum of the backend unfinished."""
        if self._backend_broken:
            raise LoftError(
                "A step failed while the backend was summing, and it cannot take a sum back. "
                "Start again, or use another all_reduce, with which the next step can work."
            )


@dataclass
class _Bucket:
    codec: str | None
    parameters: list[Tensor] = field(default_factory=list)
    size_bytes: int = 0
    # Once it is started: a view for each gradient, two flags for each (some rank has it dense,
    # or sparse), and for each chunk a function that waits for its sum.
    views: list[Tensor] = field(default_factory=list)
    flags: Any = None
    sums: list[Callable[[], object]] = field(default_factory=list)


def _into_buckets(parameters: Iterable[Tensor], codec: str | None) -> list[_Bucket]:
    buckets: list[_Bucket] = []
    filling: dict[tuple[torch.dtype, str | None], _Bucket] = {}
    for parameter in parameters:
        own = "int4" if codec == "sparse" and is_narrow(parameter.shape) else codec
        bucket = filling.setdefault(kind := (parameter.dtype, own), _Bucket(own))
        bucket.parameters.append(parameter)
        bucket.size_bytes += parameter.nbytes
        if bucket.size_bytes >= BUCKET_BYTES:
            buckets.append(filling.pop(kind))
    return [*buckets, *filling.values()]


class Reduction:
    """One sum of `.grad`, times `scale`, over the replicas.

    Every rank gives the same parameters, in the order in which their gradients get ready. A
    gradient that no rank has stays None.
    """

    def __init__(
        self, call: Call, replicas: Replicas, parameters: Sequence[Tensor], scale: float = 1.0
    ) -> None:
        self._call, self._replicas, self._scale = call, replicas, scale
        replicas.check()
        self._buckets = _into_buckets(parameters, replicas.codec)
        self._ready: set[Tensor] = set()
        self._started = 0

    def ready(self, parameter: Tensor) -> None:
        """Tells that this rank will add no more to the parameter's gradient."""
        self._ready.add(parameter)
        # In the same order on every rank. The last has nothing left to overlap with.
        for bucket in self._buckets[self._started : -1]:
            if not self._ready.issuperset(reversed(bucket.parameters)):
                break
            self._start(bucket)

    def finish(self) -> None:
        """Waits for the sums, and puts them into `.grad`."""
        for bucket in self._buckets[self._started :]:
            self._start(bucket)
        for bucket in self._buckets:
            for wait in bucket.sums:
                wait()
            bucket.sums.clear()  # they refer to this object, and the cycle would keep the gradients
        found = [bucket.flags != 0 for bucket in self._buckets]  # a GPU is waited for only once
        flags = iter(torch.cat(found).tolist() if found else ())
        for bucket in self._buckets:
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                dense, sparse = next(flags)
                if parameter.grad is not None:
                    raise LoftError(
                        "A parameter got a second gradient in one backward pass, after its first "
                        "was sent. Use torch.utils.checkpoint with use_reentrant=False."
                    )
                if dense and view.stride() != parameter.stride():
                    # Fused optimizers need a gradient that is laid out like its parameter.
                    parameter.grad = torch.empty_like(parameter).copy_(view)
                elif dense or sparse:
                    parameter.grad = view if dense else view.to_sparse(1)
                elif self._replicas.codec:  # the sum is of residuals, which wait for a gradient
                    self._replicas.new_residuals[parameter] += view / len(self._replicas.ranks)

    def _start(self, bucket: _Bucket) -> None:
        sizes = [parameter.numel() for parameter in bucket.parameters]
        flat = bucket.parameters[0].new_empty(sum(sizes) + 2 * len(sizes))
        *parts, flags = flat.split([*sizes, 2 * len(sizes)])
        kinds = []
        for parameter, part in zip(bucket.parameters, parts, strict=True):
            view = self._shaped(part, parameter)
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                view.zero_()
                kinds.append((0, 0))
            else:
                sparse = gradient.is_sparse
                torch.mul(
                    gradient.detach().to_dense() if sparse else gradient.data, self._scale, out=view
                )
                kinds.append((0, 1) if sparse else (1, 0))
            bucket.views.append(view)
        bucket.flags = flags.view(-1, 2).copy_(torch.tensor(kinds, device="cpu"), non_blocking=True)
        if (group := self._replicas.group) is not None:
            self._replicas.used_backend = True
            work = dist.all_reduce(flat, group=group, async_op=True)
            bucket.sums.append(functools.partial(self._call.wait_for, work))
        else:
            self._start_chunks(bucket, flat, flags)
        self._started += 1

    def _shaped(self, flat: Tensor, parameter: Tensor) -> Tensor:
        if self._replicas.channels_last and parameter.dim() == 4:
            return view_in_order(flat, parameter.shape, [0, 2, 3, 1])
        return flat.view(parameter.shape).data

    def _feed_back(self, bucket: _Bucket, values: Tensor) -> Tensor:
        """Adds the earlier residuals to the gradients, and gives the place for the new ones."""
        residual = torch.zeros_like(values)
        parts = residual.split([parameter.numel() for parameter in bucket.parameters])
        for parameter, view, part in zip(bucket.parameters, bucket.views, parts, strict=True):
            self._replicas.new_residuals[parameter] = self._shaped(part, parameter)
            if (earlier := self._replicas.residual_to_send(parameter)) is not None:
                view.add_(earlier)
        return residual

    def _start_chunks(self, bucket: _Bucket, flat: Tensor, flags: Tensor) -> None:
        count = max(1, bucket.size_bytes // BUCKET_BYTES)
        if codec := bucket.codec:  # the flags must stay exact
            residual = self._feed_back(bucket, values := flat[: -len(flags)])
            shapes = [parameter.shape for parameter in bucket.parameters if codec == "sparse"]
            summand = Summand(values, codec, residual, list(matrices_of(shapes)))
            chunks = [*summand.split(count), Summand(flags)]
        else:
            chunks = Summand(flat).split(count)
        stream = accelerator.current_stream(flat.device)
        for number, chunk in enumerate(chunks):
            tag = f"gradient bucket {self._started}.{number}"
            summing = functools.partial(self._sum, stream, tag, chunk)
            if len(self._buckets) == len(chunks) == 1:  # a thread would take longer than the sum
                bucket.sums.append(summing)
            else:
                bucket.sums.append(self._replicas.workers.submit(summing).result)

    def _sum(self, stream: accelerator.Stream, tag: str, chunk: Summand) -> None:
        # On the stream that filled the bucket, and not on this thread's.
        accelerator.make_current(self._call.device)
        with accelerator.on_stream(stream):
            all_reduce(self._call, self._replicas.route, tag, chunk)
