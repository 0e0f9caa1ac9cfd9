"""Runs a function on real, fresh processes that are joined by real Gloo groups."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import time
import traceback
from pathlib import Path

import cloudpickle

from loftnn.host import free_port
from loftnn.launch.local import rank_environment

os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # the fork server ignores sys.path
os.environ["OMP_NUM_THREADS"] = "1"
_SECONDS = float(os.environ.get("TEST_SECONDS", 400))
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["collector", "preload"])


def _main(payload, rank, environment, pipe):
    os.environ.clear()  # the fork server has the variables of whichever test came first
    os.environ.update(environment)
    try:
        pipe.send_bytes(pickle.dumps((None, pickle.loads(payload)(rank))))
    except BaseException:
        pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))
        sys.exit(1)


def _check_status(rank, process, expected):
    assert process.exitcode == expected, f"rank {rank}: status {process.exitcode}, not {expected}"


def run_ranks(count, function, dying=(), absent=(), restarting=(), **variables):
    """What `function(rank)` returned on each rank.

    The ranks in `dying` must be killed, and all others must end with status 0. A rank in
    `restarting` must be killed too, and then runs the function once more.
    """
    port, payload, started = free_port(), cloudpickle.dumps(function), {}
    results, failures, deadline = [None] * count, [], time.monotonic() + _SECONDS
    waiting, restarting = {}, set(restarting)

    def start(rank):
        ours, theirs = _context.Pipe(duplex=False)
        environment = {
            **rank_environment(rank, count, port),
            "TIMEOUT_SECONDS": os.environ.get("TIMEOUT_SECONDS", "90"),
            **variables,
        }
        process = _context.Process(target=_main, args=(payload, rank, environment, theirs))
        process.start()
        theirs.close()
        started[rank], waiting[ours] = (process, ours), rank

    try:
        for rank in sorted(set(range(count)) - set(absent)):
            start(rank)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, "\n".join([f"the ranks {list(waiting.values())} hang", *failures])
            rank = waiting.pop(ready[0])
            try:
                failure, results[rank] = pickle.loads(ready[0].recv_bytes())
            except EOFError:
                failure = None if rank in (*dying, *restarting) else "it died"
                if rank in restarting:
                    restarting.remove(rank)
                    started[rank][0].join()
                    _check_status(rank, started[rank][0], -signal.SIGKILL)
                    start(rank)
            if failure:
                failures.append(f"Rank {rank}: {failure}")
                deadline = min(deadline, time.monotonic() + 15)
        assert not failures, "\n".join(sorted(failures, key=lambda text: "PeerLostError" in text))
        assert not restarting, f"the ranks {sorted(restarting)} were never killed"
        for rank, (process, _) in started.items():
            process.join(20)
            _check_status(rank, process, -signal.SIGKILL if rank in dying else 0)
    finally:
        for process, pipe in started.values():
            process.kill()
            pipe.close()
    return results


def on_ranks(count, **options):
    """Runs the decorated function at once, and leaves the ranks' results under its name."""
    return lambda function: run_ranks(count, function, **options)


def barrier(trainer):
    """Unlike torch's, it works with a token too."""
    trainer._engine.job.transport.barrier("a test's barrier")


def wait_for_file(path):
    """On a rank, so `run_ranks` has the deadline."""
    while not path.exists():
        time.sleep(0.01)
