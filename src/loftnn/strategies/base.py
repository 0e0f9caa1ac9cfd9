"""What all strategies share: the job, its collectives, and the data loader."""

import abc
import dataclasses
import importlib
import io
import os
import socket
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from loftnn.accelerator import default_backend, resolve_device
from loftnn.comm.job import Job, refuse_with_token
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError, LoftError
from loftnn.net.keys import job_token
from loftnn.plan import one_of
from loftnn.strategies.loading import create_dataloader

# Launchers can put several nodes on one host, and tell them apart by these.
_NODE_VARIABLES = ("SLURM_NODEID", "GROUP_RANK", "HOROVOD_HOSTNAME")

Options = dict[str, Any]
Wrapped = tuple[nn.Module, Optimizer]


class TorchDistributedStrategy(abc.ABC):
    """The interface of all strategies for data-parallel training.

    Every worker makes the same calls. `backend` is NCCL on GPUs by default, and else Gloo.
    """

    name: ClassVar[str]
    _options: ClassVar[Sequence[str]] = ()  # that `distributed` passes on to the engine
    _needs_group: ClassVar[bool] = True  # whether its engine opens connections of its own

    def __init__(self, backend: str | None = None) -> None:
        self._backend = backend and one_of(backend, "backend", ["gloo", "nccl"])
        self._started: Job | None = None

    def init(self) -> None:
        """Joins the job of torchrun, srun, mpirun or horovodrun. Without one, it runs alone."""
        if self._started:
            raise LoftError("init() was called already. Call it once, or clean_up() in between.")
        if self._needs_group:
            refuse_with_token(f"The strategy {self.name!r}", "Use LoftStrategy")
        self._check()
        process = ProcessConfiguration.from_env()
        device = resolve_device(None if self._may_use_gpu() else "cpu", process.local_rank)
        self._process = dataclasses.replace(
            process, backend=self._backend or ("gloo" if job_token() else default_backend(device))
        )
        self._started = Job(self._process, device)
        try:
            node = [socket.gethostname(), *map(os.environ.get, _NODE_VARIABLES)]
            with self._job.transport.call("init", {"the strategy": self.name}, "Use one.") as call:
                self._nodes = list(map(str, call.exchange(node)))
            self._start()
        except BaseException as error:
            self._job.transport.broadcast_error(error)
            self.clean_up()
            raise

    def distributed(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        lr_scheduler: LRScheduler | None = None,
        **engine_options: Any,
    ) -> tuple[nn.Module, Optimizer, LRScheduler | None]:
        """Hands the model and the optimizer to the engine, and returns them with the scheduler.

        Use what this returns in a plain loop, and step the scheduler yourself.
        """
        model.to(self.device())
        if not isinstance(optimizer, Optimizer):
            raise InputError(
                f"optimizer must be a torch optimizer of the model, not {optimizer!r}."
            )
        if unknown := sorted(set(engine_options) - set(self._options)):
            raise InputError(
                f"The {self.name} strategy has no option {unknown[0]!r}. It takes "
                f"{', '.join(self._options) or 'none'}; pass each engine only its own."
            )
        self._model = model
        wrapped, stepping = self._wrap(model, optimizer, engine_options)
        return wrapped, stepping, lr_scheduler

    def create_dataloader(
        self,
        dataset: Dataset[Any],
        batch_size: int = 1,
        shuffle: bool | None = None,
        *,
        each_once: bool = False,
        seed: int = 0,
        **options: Any,
    ) -> DataLoader[Any]:
        """A loader for this worker's part of the data. `options` are `DataLoader`'s.

        It reshuffles for each epoch by itself, and repeats a few samples so that all workers get as
        many. With `each_once`, for evaluation, it does neither.
        """
        place = self.global_rank(), self.global_world_size()
        return create_dataloader(dataset, batch_size, shuffle, each_once, seed, place, options)

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the model's state on the CPU, under its plain names. All workers call this."""
        if not hasattr(self, "_model"):
            raise LoftError("There is no model yet. Call strategy.distributed() first.")
        return {
            name: value.to("cpu", copy=True) if isinstance(value, Tensor) else value
            for name, value in self._model.state_dict().items()
        }

    def clean_up(self) -> None:
        """Leaves the job. A script that ends without this leaves it cleanly too."""
        if self._started:
            self._started.leave()
        self._started = None

    def device(self) -> str:
        return str(self._job.device)

    @property
    def is_main_worker(self) -> bool:
        return self.global_rank() == 0

    def global_rank(self) -> int:
        return self._job.rank

    def global_world_size(self) -> int:
        return len(self._job.transport.ranks)

    def local_rank(self) -> int:
        rank = self.global_rank()
        return self._nodes[:rank].count(self._nodes[rank])

    def local_world_size(self) -> int:
        return self._nodes.count(self._nodes[self.global_rank()])

    def barrier(self) -> None:
        self._job.transport.barrier("barrier")

    def gather(self, tensor: Tensor, dst_rank: int = 0) -> list[Tensor] | None:
        """Collects all workers' tensors, of any shapes, on `dst_rank`. The others get None."""
        return self._send("gather", tensor, None, dst_rank, _checked_tensor, lambda x: x)

    def gather_obj(self, obj: Any, dst_rank: int = 0) -> list[Any] | None:
        """Collects all workers' objects on `dst_rank`. The others get None."""
        return self._send("gather_obj", obj, None, dst_rank, _to_bytes, _from_bytes)

    def allgather_obj(self, obj: Any) -> list[Any]:
        """Gives every worker the objects of all, by rank."""
        return self._send("allgather_obj", obj, None, None, _to_bytes, _from_bytes) or []

    def broadcast_obj(self, obj: Any, src_rank: int = 0) -> Any:
        """Gives every worker the object of `src_rank`."""
        return (self._send("broadcast_obj", obj, src_rank, None, _to_bytes, _from_bytes) or [])[0]

    @property
    def _job(self) -> Job:
        if not self._started:
            raise LoftError(f"{type(self).__name__} is not running. Call strategy.init() first.")
        return self._started

    def _may_use_gpu(self) -> bool:
        return True

    def _check(self) -> None:  # noqa: B027
        """Raises if the strategy cannot run, before the job is joined."""

    def _start(self) -> None:  # noqa: B027
        """Starts the engine, once the job is joined."""

    @abc.abstractmethod
    def _wrap(self, model: nn.Module, optimizer: Optimizer, options: Options) -> Wrapped:
        """Hands the model and the optimizer to the engine, and gives what the loop is to use."""

    def _send(
        self,
        name: str,
        value: Any,
        source: int | None,
        sink: int | None,
        pack: Callable[[Any], Tensor],
        unpack: Callable[[Tensor], Any],
    ) -> list[Any] | None:
        """Sends `value` from `source` to `sink`, where None is all ranks. Sinks get a list."""
        transport = self._job.transport
        with transport.call(name, {"the rank given": str((source, sink))}) as call:
            for rank in (source, sink):
                if rank is not None and rank not in transport.ranks:
                    raise InputError(f"{name} got rank {rank!r}. Give 0 to {transport.ranks[-1]}.")
            sources, sinks = (transport.ranks if r is None else [r] for r in (source, sink))
            own = pack(value) if call.rank in sources else None
            for peer in sinks if own is not None else ():
                if peer != call.rank:
                    call.send(peer, name, [own])
            found = None
            if call.rank in sinks:
                parts = (own if r == call.rank else call.receive(r, name)[0] for r in sources)
                found = [unpack(part) for part in parts if part is not None]
            call.exchange()
        return found


def import_engine(module: str, install: str) -> ModuleType:
    """Imports an engine's module, or raises an error that tells how to `install` it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LoftError(f"Cannot import {module} ({error}). Install it: {install}") from None


def _checked_tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise InputError(f"gather takes a tensor, not a {type(value).__name__}. Use gather_obj.")
    return value.detach().clone()


def _to_bytes(value: Any) -> Tensor:
    try:
        torch.save(value, stream := io.BytesIO())
        _from_bytes(data := torch.frombuffer(bytearray(stream.getbuffer()), dtype=torch.uint8))
    except Exception as error:
        raise InputError(
            f"This {type(value).__name__} cannot be sent, since no worker runs code that another "
            "sent. Use tensors, numbers, strings, and lists, tuples and dicts of those."
        ) from error
    return data


def _from_bytes(data: Tensor) -> Any:
    return torch.load(io.BytesIO(data.cpu().numpy().data), "cpu", weights_only=True)
