"""`ParallelContext`: the ranks of a job as a grid of data, pipeline and tensor groups."""

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from loftnn.accelerator import resolve_device
from loftnn.comm.job import Job, refuse_with_token
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError
from loftnn.launchers import open_mpi_variables, slurm_variables
from loftnn.plan import whole_number

_AXES = ("data", "pipeline", "tensor")


@dataclass(frozen=True)
class Axis:
    """This rank's group along one axis. `ranks`, `previous` and `next` are ranks of the job."""

    group: dist.ProcessGroup
    ranks: tuple[int, ...]
    place: int

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def previous(self) -> int | None:
        return self.ranks[self.place - 1] if self.place else None

    @property
    def next(self) -> int | None:
        return self.ranks[self.place + 1] if self.place + 1 < self.size else None


class ParallelContext:
    """The process groups of a grid of ranks.

    Every rank makes one, with `from_torch`, `from_slurm` or `from_openmpi`. Neighbouring ranks
    form a tensor group. Without a `data_parallel_size`, it takes the rest.
    """

    def __init__(
        self, process: ProcessConfiguration, data: int | None, pipeline: int, tensor: int
    ) -> None:
        refuse_with_token("ParallelContext")
        self.process = process
        device = resolve_device("cuda" if process.backend == "nccl" else "cpu", process.local_rank)
        self._job = Job(process, device)
        invariants = {"the sizes of the groups": str((data, pipeline, tensor))}
        try:
            with self._job.transport.call("making groups", invariants) as call:
                sizes = _sizes(process.world_size, data, pipeline, tensor)
                call.exchange()
            with self._job.on_own_interface():
                grid = torch.arange(process.world_size, device="cpu").view(sizes)
                self.mesh = DeviceMesh(device.type, grid, mesh_dim_names=_AXES)
        except BaseException:
            self.close()
            raise
        self.data, self.pipeline, self.tensor = map(self._axis, _AXES)

    @classmethod
    def from_torch(
        cls,
        data_parallel_size: int | None = None,
        pipeline_parallel_size: int = 1,
        tensor_parallel_size: int = 1,
        backend: str = "gloo",
    ) -> "ParallelContext":
        """Joins a job under torchrun, or with its five variables set."""
        process = dataclasses.replace(ProcessConfiguration.from_env(), backend=backend)
        return cls(process, data_parallel_size, pipeline_parallel_size, tensor_parallel_size)

    @classmethod
    def from_slurm(cls, *sizes: Any, **options: Any) -> "ParallelContext":
        """Like `from_torch`, under srun. It also sets the five variables."""
        os.environ.update(slurm_variables())
        return cls.from_torch(*sizes, **options)

    @classmethod
    def from_openmpi(cls, *sizes: Any, **options: Any) -> "ParallelContext":
        """Like `from_torch`, under mpirun. It also sets the five variables."""
        os.environ.update(open_mpi_variables())
        return cls.from_torch(*sizes, **options)

    def close(self) -> None:
        """Leaves the job. A script that ends without this leaves it cleanly too."""
        self._job.leave()

    def _axis(self, name: str) -> Axis:
        group = self.mesh.get_group(name)
        ranks = tuple(dist.get_process_group_ranks(group))
        return Axis(group, ranks, ranks.index(self.process.rank))


def _sizes(world_size: int, data: int | None, pipeline: int, tensor: int) -> list[int]:
    sizes = [
        whole_number(1 if size is None and name == "data" else size, f"{name}_parallel_size", 1)
        for name, size in zip(_AXES, (data, pipeline, tensor), strict=True)
    ]
    if data is None:
        sizes[0] = max(1, world_size // math.prod(sizes))
    if math.prod(sizes) != world_size:
        raise InputError(
            f"The data, pipeline and tensor sizes {sizes} multiply to {math.prod(sizes)}, and the "
            f"job has {world_size} ranks. Choose sizes whose product is {world_size}."
        )
    return sizes
