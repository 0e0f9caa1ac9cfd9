"""A way for the bodies of messages between two GPUs that bypasses the host."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from loftnn import accelerator
from loftnn.net.workers import Workers

GroupBuilder = Callable[[dist.Store, int], Any]  # from a store and a side, to a group of two


class NcclChannel:
    """One end, `side` 0 or 1, of the channel between two ranks.

    NCCL matches transfers by order and needs their size. So a message's head travels on the
    link, the receiver posts the receive when it sees the head, and each direction has a group,
    a thread and a stream of its own. Directions are numbered by the side that sends.
    """

    def __init__(
        self, build: GroupBuilder, store: dist.Store, side: int, device: torch.device
    ) -> None:
        self._side, self._device = side, device
        self.order = threading.Lock()  # a sender holds it from a message's head to its body
        self._groups: list[Any] = []
        self._stores = [dist.PrefixStore(str(way), store) for way in range(2)]
        self._streams = [accelerator.new_stream(device) for _ in range(2)]
        self._workers = [Workers(1, "loftnn-nccl") for _ in range(2)]
        self._connected = self._workers[0].submit(self._connect, build)

    def send(self, body: Tensor) -> "Future[Tensor]":
        return self._start(self._side, body)

    def receive(self, size_bytes: int) -> "Future[Tensor]":
        return self._start(
            1 - self._side, torch.empty(size_bytes, dtype=torch.uint8, device=self._device)
        )

    def close(self) -> None:
        for workers in self._workers:
            workers.close()
        for group in self._groups:
            group.abort()

    def _start(self, way: int, body: Tensor) -> "Future[Tensor]":
        stream, current = self._streams[way], accelerator.current_stream(self._device)
        if stream and current:  # queued kernels may still use the body's memory
            stream.wait_stream(current)
        return self._workers[way].submit(
            lambda: (self._connected.result(), self._move(way, body))[1]
        )

    def _connect(self, build: GroupBuilder) -> None:
        # One after the other: NCCL can deadlock if one connects while the other already waits.
        for way, store in enumerate(self._stores):
            self._groups.append(build(store, self._side))
            self._move(way, torch.empty(1, dtype=torch.uint8, device=self._device))

    def _move(self, way: int, body: Tensor) -> Tensor:
        accelerator.make_current(self._device)
        with accelerator.on_stream(stream := self._streams[way]):
            start = self._groups[way].send if way == self._side else self._groups[way].recv
            start([body], 1 - self._side, 0).wait()
            if stream:
                stream.synchronize()
        return body
