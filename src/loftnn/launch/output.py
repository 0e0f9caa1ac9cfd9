"""The output of several processes in one stream, with a name before each line."""

import contextlib
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from loftnn.units import printable

_LAST_OUTPUT_SECONDS = 30.0
_LONGEST_LINE_BYTES = 1 << 16


class PrefixedOutput:
    """Copies the output of processes to this one's, with a name before each line.

    It writes in threads, so that a slow reader never holds up the emulated network.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._lock, self._width = threading.Lock(), max(map(len, names)) + 3
        self._threads: list[threading.Thread] = []
        self._own = ThreadPoolExecutor(1)

    def relay(self, name: str, process: "subprocess.Popen[bytes]") -> None:
        """Starts copying a process's stdout and stderr."""
        prefix = f"[{name}]".ljust(self._width).encode()
        for pair in ((process.stdout, sys.stdout.buffer), (process.stderr, sys.stderr.buffer)):
            self._threads.append(
                threading.Thread(target=self._copy, args=(prefix, *pair), daemon=True)
            )
            self._threads[-1].start()

    def say(self, text: str) -> None:
        """Writes a line of the emulator's own to stderr, without waiting."""
        self._own.submit(self._write, sys.stderr.buffer, f"{printable(text)}\n".encode())

    def finish(self) -> None:
        """Waits, for a limited time, until all output is written."""
        for thread in self._threads:
            thread.join(_LAST_OUTPUT_SECONDS)
        with contextlib.suppress(Exception):
            self._own.submit(int).result(_LAST_OUTPUT_SECONDS)

    def _copy(self, prefix: bytes, source: IO[bytes], sink: IO[bytes]) -> None:
        with source, contextlib.suppress(OSError):  # a closed reader reaches the command too
            while line := source.readline(_LONGEST_LINE_BYTES):
                self._write(sink, prefix + line.removesuffix(b"\n") + b"\n")

    def _write(self, sink: IO[bytes], line: bytes) -> None:
        with self._lock:
            sink.write(line)
            sink.flush()
