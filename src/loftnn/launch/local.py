"""Running a command as several ranks on this machine."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from types import FrameType

import psutil

MOST_LOCAL_RANKS = 64

# A rank that sees another fail says why and ends by itself, so it gets time for that.
_GRACE_SECONDS = 3.0
_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def rank_environment(rank: int, count: int, port: int) -> dict[str, str]:
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    return {
        "OMP_NUM_THREADS": str(max(1, (cores or 1) // count)),
        **os.environ,
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


def run_ranks(command: Sequence[str], count: int) -> int:
    """Returns the status of the first rank that failed, or 0. No rank outlives this call."""
    port, ranks = free_port(), list[subprocess.Popen[bytes]]()
    status, deadline = 0, float("inf")

    def pass_on(number: int, _frame: FrameType | None) -> None:
        nonlocal status, deadline
        status, deadline = status or 128 + number, min(deadline, time.monotonic() + _GRACE_SECONDS)
        for rank in ranks:
            rank.send_signal(number)

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        for rank in range(count):
            process = subprocess.Popen(
                command,
                env=rank_environment(rank, count, port),
                start_new_session=True,  # so that Ctrl-C reaches a rank once, from here
                preexec_fn=_end_with_parent if sys.platform == "linux" else None,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        while True:
            codes = [process.poll() for process in ranks]
            if not status and (failed := next(filter(None, codes), 0)):
                status = failed if failed > 0 else 128 - failed
                deadline = time.monotonic() + _GRACE_SECONDS
                if failed < 0:
                    name = signal.Signals(-failed).name
                    print(f"Rank {codes.index(failed)} was ended by {name}.", file=sys.stderr)
            if None not in codes or time.monotonic() > deadline:
                return status
            time.sleep(_POLL_SECONDS)


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
