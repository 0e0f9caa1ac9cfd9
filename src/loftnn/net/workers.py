"""Background work that never keeps a failing process alive."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Workers:
    """A pool of up to `most` daemon threads, which start tasks in order.

    Python would wait at exit for a `ThreadPoolExecutor`'s threads, before the other ranks have been
    told why this one ends.
    """

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name, self._count = most, name, 0
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def submit(self, function: Callable[..., Any], *args: Any) -> "Future[Any]":
        future: Future[Any] = Future()
        self._tasks.put((future, function, args))
        if self._count < self._most:
            self._count += 1
            threading.Thread(
                target=_work, args=(self._tasks,), name=self._name, daemon=True
            ).start()
        return future

    def close(self) -> None:
        """Lets the threads end after the tasks that are queued, without waiting for them."""
        for _ in range(self._count):
            self._tasks.put(None)
        self._count = 0

    __del__ = close


def _work(tasks: "queue.SimpleQueue[Any]") -> None:
    while task := tasks.get():
        future, function, args = task
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)
        del task, future, function, args
