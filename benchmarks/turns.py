"""Systems that take turns on the devices of one emulated cluster, each in processes of its own."""

import contextlib
import gc
import io
import itertools
import multiprocessing
import os
import pickle
import sys
import time
from pathlib import Path

import torch.distributed as dist

_ports = itertools.count(29600)


class System:
    """Every device makes the same calls. In its process group, the devices are in `order`.

    `workload` is a function that loads the model and its batch. With `before`, the system has
    the LoftNN of the checkout that the variable BEFORE names.
    """

    def __init__(self, workload, order, before=False):
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, workload, order, next(_ports), before), daemon=True
        )
        self._process.start()
        theirs.close()

    def build(self, function, *arguments):
        """Also takes a first step. Gives LoftNN's plan."""
        return self._ask("build", function, *arguments)

    def seconds(self, steps):
        """For each of that many steps in a row."""
        return self._ask("time", steps)

    def close(self):
        self._process.kill()
        self._process.join()

    def _ask(self, *request):
        self._pipe.send(request)
        return self._pipe.recv()


def earlier_source():
    source = Path(os.environ.get("BEFORE", ""), "src").resolve()
    if not (os.environ.get("BEFORE") and (source / "loftnn").is_dir()):
        sys.exit("Set BEFORE to another checkout of LoftNN, as `git worktree add` makes one.")
    return source


def _import_earlier(workload):
    """Forgets LoftNN and the workloads. Gives `workload` as imported anew."""
    pickled = pickle.dumps(workload)
    for name in list(sys.modules):
        if name.partition(".")[0] in ("loftnn", "systems", "hub_models"):
            del sys.modules[name]
    sys.path.insert(0, str(earlier_source()))
    os.environ["LOFTNN_CACHE_DIR"] = str(earlier_source().parent / "build" / "cache")
    return pickle.loads(pickled)


def _serve(pipe, workload, order, port, before):
    workload = _import_earlier(workload) if before else workload
    device = int(os.environ["RANK"])
    store = dist.TCPStore(os.environ["MASTER_ADDR"], port, len(order), is_master=device == 0)
    os.environ["RANK"] = str(order.index(device))
    dist.init_process_group("gloo", store=store, rank=order.index(device), world_size=len(order))
    step = None
    while True:
        kind, first, *arguments = pipe.recv()
        if kind == "build":
            if hasattr(step, "trainer"):
                step.trainer.close()
            step = None
            gc.collect()
            with contextlib.redirect_stdout(io.StringIO()):
                step = first(workload(), *arguments)
                step()
            answer = [step.trainer.plan if hasattr(step, "trainer") else None]
        else:
            dist.barrier()
            start = time.perf_counter()
            for _ in range(first):
                step()
            dist.barrier()
            answer = [(time.perf_counter() - start) / first]
        dist.broadcast_object_list(answer)
        pipe.send(answer[0])
