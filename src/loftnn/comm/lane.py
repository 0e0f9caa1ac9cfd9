"""A way for message bodies from one GPU to another that bypasses the host: NCCL."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

GroupBuilder = Callable[[dist.Store, int], Any]


def nccl_pair(store: dist.Store, side: int) -> Any:
    return dist.ProcessGroupNCCL(store, side, 2, dist.ProcessGroupNCCL.Options())


class Lane:
    """One end of a one-way group of two ranks. Side 0 sends, and side 1 receives.

    NCCL matches transfers by order and needs their size. So the message's head travels on the
    link, the receiver posts the receive when it sees the head, and each direction has a group,
    a thread and a stream of its own.
    """

    def __init__(
        self, build: GroupBuilder, store: dist.Store, side: int, device: torch.device
    ) -> None:
        self._build, self._store, self._side, self._device = build, store, side, device
        self._group: Any = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._worker = ThreadPoolExecutor(1, "loftnn-lane")

    def send(self, body: Tensor) -> "Future[Tensor]":
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        return self._worker.submit(self._transfer, body)

    def receive(self, size_bytes: int) -> "Future[Tensor]":
        body = torch.empty(size_bytes, dtype=torch.uint8, device=self._device)
        return self.send(body)  # the same wait: queued kernels may still use that memory

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)
        if self._group is not None:
            self._group.abort()

    def _transfer(self, body: Tensor) -> Tensor:
        with contextlib.ExitStack() as stack:
            if self._stream is not None:
                torch.cuda.set_device(self._device)
                stack.enter_context(torch.cuda.stream(self._stream))
                stack.callback(self._stream.synchronize)
            if self._group is None:
                self._group = self._build(self._store, self._side)
            start = self._group.recv if self._side else self._group.send
            start([body], 1 - self._side, 0).wait()
        return body
