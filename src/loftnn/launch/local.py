"""Running a command as several ranks on this machine."""

import contextlib
import ctypes
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

from loftnn.host import free_port, usable_cores

MOST_LOCAL_RANKS = 64
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# A rank that sees another fail says why and ends by itself, so it gets time for that.
_GRACE_SECONDS = 3.0
_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


def rank_environment(rank: int, count: int, port: int) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": str(max(1, len(usable_cores()) // count)),
        **os.environ,
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


class Ranks(contextlib.ExitStack):
    """Processes that get this one's Ctrl-C and SIGTERM, and that end with the `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.processes: list[subprocess.Popen[bytes]] = []
        self._status, self._deadline = 0, math.inf
        self._signalled = False
        for number in ENDING_SIGNALS:
            self.callback(signal.signal, number, signal.signal(number, self._pass_on))

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        prepare: Callable[[], None] = lambda: None,
        **streams: Any,
    ) -> "subprocess.Popen[bytes]":
        """`prepare` runs in the new process, before the command."""

        def in_child() -> None:
            end_with_parent()
            prepare()

        process = subprocess.Popen(
            command,
            env=environment,
            start_new_session=True,  # so that Ctrl-C reaches a rank once, from here
            preexec_fn=in_child,
            **streams,
        )
        self.processes.append(process)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def outcome(self) -> int | None:
        """Once it is over: the status of the first rank that failed, or 0."""
        codes = [process.poll() for process in self.processes]
        if not self._status and (failed := next(filter(None, codes), 0)):
            self._wind_down(failed if failed > 0 else 128 - failed)
            if failed < 0:
                name = signal.Signals(-failed).name
                print(f"Rank {codes.index(failed)} was ended by {name}.", file=sys.stderr)
        return self._status if None not in codes or time.monotonic() > self._deadline else None

    def _wind_down(self, status: int) -> None:
        self._status = self._status or status
        self._deadline = min(self._deadline, time.monotonic() + _GRACE_SECONDS)

    def _pass_on(self, number: int, _frame: FrameType | None) -> None:
        if not self._signalled:
            self._signalled = True
            self._wind_down(128 + number)
            for process in self.processes:
                process.send_signal(number)


def run_ranks(command: Sequence[str], count: int) -> int:
    """Returns the status of the first rank that failed, or 0. No rank outlives this call."""
    port = free_port()
    with Ranks() as ranks:
        for rank in range(count):
            ranks.start(command, rank_environment(rank, count, port))
        while (status := ranks.outcome()) is None:
            time.sleep(_POLL_SECONDS)
        return status


def end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
