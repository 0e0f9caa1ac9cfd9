"""Horovod (Sergeev and Del Balso, 2018) behind a plain training loop, under any launcher."""

import contextlib
import http.server
import os
import threading
from typing import Any

from torch import nn
from torch.optim import Optimizer

from loftnn.comm.addresses import interface_of
from loftnn.errors import InputError
from loftnn.runtime.backward import after_each_backward
from loftnn.strategies.base import Options, TorchDistributedStrategy, Wrapped, import_engine

_INSTALL = "run scripts/install-horovod.sh from LoftNN's sources, in this environment"
_LONGEST_VALUE_BYTES = 1 << 20


class HorovodStrategy(TorchDistributedStrategy):
    """Trains with Horovod. Its options are `compression`, `op` and `gradient_predivide_factor`."""

    name, _options = "horovod", ("compression", "op", "gradient_predivide_factor")

    def _check(self) -> None:
        self._horovod = import_engine("horovod.torch", _INSTALL)

    def _may_use_gpu(self) -> bool:
        return bool(self._horovod.cuda_built())

    def _start(self) -> None:
        self._undo = contextlib.ExitStack()
        under_mpi = "OMPI_COMM_WORLD_SIZE" in os.environ and self._horovod.mpi_built()
        if "HOROVOD_GLOO_RENDEZVOUS_ADDR" not in os.environ and not under_mpi:
            for name, value in self._rendezvous().items():
                if f"HOROVOD_{name}" not in os.environ:
                    os.environ[f"HOROVOD_{name}"] = str(value)
                    self._undo.callback(os.environ.pop, f"HOROVOD_{name}")
        self._horovod.init()
        self._undo.callback(self._horovod.shutdown)

    def _rendezvous(self) -> dict[str, Any]:
        """The variables that horovodrun would give this worker. Rank 0 starts their store."""
        transport, rank, port = self._job.transport, self.global_rank(), None
        if rank == 0:
            store = http.server.ThreadingHTTPServer((transport.hosts[0], 0), _RendezvousHandler)
            vars(store)["values"], port = {}, store.server_port
            threading.Thread(target=store.serve_forever, args=(0.05,), daemon=True).start()
            self._undo.callback(store.server_close)
            self._undo.callback(store.shutdown)
        with transport.call("starting Horovod") as call:
            ports, local_ranks = zip(*call.exchange([port, self.local_rank()]), strict=True)
        return {
            "RANK": rank,
            "SIZE": self.global_world_size(),
            "LOCAL_RANK": self.local_rank(),
            "LOCAL_SIZE": self.local_world_size(),
            "CROSS_RANK": local_ranks[:rank].count(self.local_rank()),
            "CROSS_SIZE": local_ranks.count(self.local_rank()),
            "HOSTNAME": f"node{self._nodes.index(self._nodes[rank])}",
            "CONTROLLER": "gloo",
            "CPU_OPERATIONS": "gloo",
            "GLOO_RENDEZVOUS_ADDR": transport.hosts[0],
            "GLOO_RENDEZVOUS_PORT": ports[0],
            "GLOO_IFACE": interface_of(transport.hosts[rank]) or "lo",
            "GLOO_TIMEOUT_SECONDS": max(1, round(self._process.timeout.total_seconds())),
        }

    def _wrap(self, model: nn.Module, optimizer: Optimizer, options: Options) -> Wrapped:
        horovod, size = self._horovod, self.global_world_size()
        if options.get("op") == horovod.Adasum:
            raise InputError("op=Adasum needs Horovod's own training loop. Use Average or Sum.")
        if options.get("op") == horovod.Sum:  # a second backward pass would sum the first again
            options = {**options, "op": horovod.Average}
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.register_hook(lambda gradient: gradient * size)
        horovod.broadcast_parameters(model.state_dict(), root_rank=0)
        summing = horovod.DistributedOptimizer(optimizer, model.named_parameters(), **options)
        # It shares the groups of the caller's optimizer, which so goes on to do the steps. That
        # keeps its state and its scheduler, and the sums are there when backward returns.
        if size > 1:
            after_each_backward(model, summing.synchronize)
        return model, optimizer

    def clean_up(self) -> None:
        if hasattr(self, "_undo"):
            self._undo.close()
        super().clean_up()


class _RendezvousHandler(http.server.BaseHTTPRequestHandler):
    """Serves the key-value store at which Horovod's workers meet.

    Horovod's own listens on every address of the machine, and this one only on the job's.
    """

    server: Any
    timeout = 30

    def do_GET(self) -> None:
        value = self.server.values.get(self.path)
        self._answer(404 if value is None else 200, value or b"")

    def do_PUT(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not (length.isdecimal() and int(length) <= _LONGEST_VALUE_BYTES):
            return self._answer(400, b"")
        self.server.values[self.path] = self.rfile.read(int(length))
        return self._answer(200, b"")

    def do_DELETE(self) -> None:
        self._answer(200, b"")

    def log_message(self, *_: Any) -> None:
        pass

    def _answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
