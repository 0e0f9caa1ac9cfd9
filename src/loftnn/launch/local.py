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

from loftnn.host import free_port, shell_status, usable_cores

MOST_LOCAL_RANKS = 64
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# A rank that sees another fail says why and ends by itself, so it gets time for that.
_GRACE_SECONDS = 3.0
_CHECKPOINT_SECONDS = 120.0  # after SIGTERM
_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


def rank_environment(rank: int, count: int, port: int) -> dict[str, str]:
    """This process's environment, with the launcher's variables for one of `count` local ranks."""
    return {
        "OMP_NUM_THREADS": str(max(1, len(usable_cores()) // count)),
        **os.environ,
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


class RankProcesses(contextlib.ExitStack):
    """Child processes that get this one's Ctrl-C and SIGTERM, and end with the `with` block.

    With `keep_going`, the others go on when one fails.
    """

    def __init__(self, keep_going: bool) -> None:
        super().__init__()
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self._keep_going, self._reported = keep_going, set[int]()
        self._status, self._deadline = 0, math.inf
        self.signalled = False
        for number in ENDING_SIGNALS:
            self.callback(signal.signal, number, signal.signal(number, self._forward_signal))

    def start(
        self,
        rank: int,
        command: Sequence[str],
        environment: Mapping[str, str],
        prepare: Callable[[], None] = lambda: None,
        **streams: Any,
    ) -> "subprocess.Popen[bytes]":
        """Starts a rank's process. `prepare` runs in the new process, before the command."""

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
        self.processes[rank] = process
        self._reported.discard(rank)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def outcome(self) -> int | None:
        """Polls the ranks: None while the run lasts, then the first failure's status, or 0."""
        codes = {rank: process.poll() for rank, process in self.processes.items()}
        for rank, code in codes.items():
            if code and rank not in self._reported and self._deadline == math.inf:
                self._reported.add(rank)
                self._status = self._status or shell_status(code)
                going_on = " The others go on if they can." * (
                    self._keep_going and None in codes.values()
                )
                if code < 0 or going_on:
                    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else "has failed"
                    print(f"Rank {rank} {how}.{going_on}", file=sys.stderr)
                if not self._keep_going:
                    self._end_within(_GRACE_SECONDS)
        over = None not in codes.values() or time.monotonic() > self._deadline
        return self._status if over else None

    def kill(self, rank: int) -> None:
        """Kills a rank on purpose, which does not count as a failure."""
        self._reported.add(rank)
        self.processes[rank].kill()
        self.processes[rank].wait()

    def _end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def _forward_signal(self, number: int, _frame: FrameType | None) -> None:
        patient = number == signal.SIGTERM and not self.signalled
        self._end_within(_CHECKPOINT_SECONDS if patient else _GRACE_SECONDS)
        if not self.signalled:
            self.signalled, self._status = True, self._status or 128 + number
            for process in self.processes.values():
                process.send_signal(number)


def run_ranks(
    command: Sequence[str], count: int, keep_going: bool = False, any_success: bool = False
) -> int:
    """Runs `command` as `count` ranks, and returns the status of the first that failed, or 0.

    With `keep_going` the others go on after a failure, and with `any_success` the status is 0 if
    any rank gets to the end. No rank outlives this call.
    """
    port = free_port()
    with RankProcesses(keep_going) as ranks:
        for rank in range(count):
            ranks.start(rank, command, rank_environment(rank, count, port))
        while (status := ranks.outcome()) is None:
            time.sleep(_POLL_SECONDS)
        finished = any(process.poll() == 0 for process in ranks.processes.values())
        return 0 if any_success and finished and not ranks.signalled else status


def end_with_parent() -> None:
    """Has Linux kill this process when its parent dies."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
