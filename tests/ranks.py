"""Runs a function on real, fresh processes that are joined by real Gloo groups."""

import multiprocessing
import os
import pickle
import sys
import time
import traceback
from pathlib import Path

import cloudpickle

from loftnn.host import free_port
from loftnn.launch.local import rank_environment

os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # the fork server ignores sys.path
os.environ["OMP_NUM_THREADS"] = "1"
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preload", "pytest", "ranks"])


def _main(payload, rank, environment, pipe):
    os.environ.update(environment)
    try:
        pipe.send_bytes(pickle.dumps((None, pickle.loads(payload)(rank))))
    except BaseException:
        pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))
        sys.exit(1)


def run_ranks(count, function, dying=(), absent=(), **variables):
    """What `function(rank)` returned on each rank. All but `dying` must end with status 0."""
    port, payload, started = free_port(), cloudpickle.dumps(function), {}
    results, failures, deadline = [None] * count, [], time.monotonic() + 200
    try:
        for rank in sorted(set(range(count)) - set(absent)):
            ours, theirs = _context.Pipe(duplex=False)
            environment = {
                **rank_environment(rank, count, port),
                "TIMEOUT_SECONDS": os.environ.get("TIMEOUT_SECONDS", "90"),
                **variables,
            }
            process = _context.Process(target=_main, args=(payload, rank, environment, theirs))
            process.start()
            theirs.close()
            started[rank] = process, ours
        for rank, (_, pipe) in started.items():
            assert pipe.poll(deadline - time.monotonic()), f"rank {rank} hangs"
            try:
                failure, results[rank] = pickle.loads(pipe.recv_bytes())
            except EOFError:
                failure = None if rank in dying else "it died"
            if failure:
                failures.append(f"Rank {rank}: {failure}")
        assert not failures, "\n".join(sorted(failures, key=lambda text: "PeerLostError" in text))
        for rank, (process, _) in started.items():
            process.join(20)
            assert rank in dying or process.exitcode == 0, f"rank {rank}: status {process.exitcode}"
    finally:
        for process, pipe in started.values():
            process.kill()
            pipe.close()
    return results


def on_ranks(count, **options):
    """Runs the decorated function at once, and leaves the ranks' results under its name."""
    return lambda function: run_ranks(count, function, **options)
