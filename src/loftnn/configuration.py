"""The settings that callers pass in: for the process, recovery, sites and the pipeline wrappers."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from enum import Enum
from typing import Any

from loftnn.errors import InputError
from loftnn.files import PathLike
from loftnn.launchers import LAUNCH_VARIABLES, adopt_launcher
from loftnn.plan import checked_compression, listed, one_of, whole_number

DEFAULT_TIMEOUT = timedelta(minutes=30)
_LONGEST_TIMEOUT = timedelta(days=20)  # torch's store counts milliseconds in 32 bits


def is_available() -> bool:
    """Whether a launcher has set RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.

    Under srun, mpirun and horovodrun, this sets them.
    """
    adopt_launcher(timeout_from_env().total_seconds())
    return all(os.environ.get(name) for name in LAUNCH_VARIABLES)


def integer_variable(name: str) -> int:
    """The value of an environment variable that must be a whole number."""
    text = os.environ.get(name, "")
    try:
        return int(text)
    except ValueError:
        raise InputError(f"{name} is {text!r}. Set it to a whole number.") from None


@dataclass(frozen=True)
class ProcessConfiguration:
    """This process's place in the job. `timeout` is how long another rank may stay silent."""

    rank: int
    local_rank: int
    world_size: int
    backend: str = "gloo"
    timeout: timedelta = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        for name in ("rank", "local_rank", "world_size"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 0:
                raise InputError(f"{name} is {getattr(self, name)!r}. Give a whole number from 0.")
        if self.rank >= self.world_size:
            raise InputError(
                f"The rank is {self.rank} and the world size is {self.world_size}. "
                "Ranks count from 0 to one less than the world size."
            )
        if self.backend not in ("gloo", "nccl"):
            raise InputError(f"backend must be 'gloo' or 'nccl', not {self.backend!r}.")
        if not (
            isinstance(self.timeout, timedelta) and timedelta(0) < self.timeout <= _LONGEST_TIMEOUT
        ):
            raise InputError(
                f"timeout must be a datetime.timedelta above 0 and of at most "
                f"{_LONGEST_TIMEOUT.days} days, not {self.timeout!r}."
            )

    @classmethod
    def from_env(cls) -> "ProcessConfiguration":
        """Reads a launcher's variables and TIMEOUT_SECONDS. Without a launcher: a world of one."""
        timeout = timeout_from_env()
        adopt_launcher(timeout.total_seconds())
        placed = os.environ.get("RANK", "0") != "0" or os.environ.get("WORLD_SIZE", "1") != "1"
        if not placed:
            local_rank = integer_variable("LOCAL_RANK") if os.environ.get("LOCAL_RANK") else 0
            return cls(0, local_rank, 1, timeout=timeout)
        if missing := [name for name in LAUNCH_VARIABLES if not os.environ.get(name)]:
            raise InputError(
                f"This process is part of a job, but lacks {', '.join(missing)}. "
                f"Set all of {', '.join(LAUNCH_VARIABLES)}, or start it with torchrun."
            )
        rank, local_rank, world_size = map(integer_variable, LAUNCH_VARIABLES[:3])
        return cls(rank, local_rank, world_size, timeout=timeout)


def checked_process(process: ProcessConfiguration | None) -> ProcessConfiguration:
    """The caller's `process_config` after a type check, or else the one from the environment."""
    if not (process is None or isinstance(process, ProcessConfiguration)):
        raise InputError(f"process_config must be a loftnn.ProcessConfiguration, not {process!r}.")
    return process or ProcessConfiguration.from_env()


def timeout_from_env() -> timedelta:
    text = os.environ.get("TIMEOUT_SECONDS")
    if not text:
        return DEFAULT_TIMEOUT
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    longest = _LONGEST_TIMEOUT.total_seconds()
    if not 0 < seconds <= longest:
        raise InputError(
            f"TIMEOUT_SECONDS is {text!r}. Set it to a number above 0, up to {longest:.0f}."
        )
    return timedelta(seconds=seconds)


@dataclass(frozen=True)
class Recovery:
    """Lets a `Trainer` go on when ranks are lost.

    Every `snapshot_every` steps, each part of the state is copied to `copies` other ranks. None is
    as often as idle link time allows. If the ranks that are left cannot go on, they write a
    checkpoint to the folder `rescue`; by default to a new one in the working directory.
    """

    snapshot_every: int | None = None
    _: KW_ONLY
    copies: int = 2
    rescue: PathLike | None = None

    def __post_init__(self) -> None:
        if self.snapshot_every is not None:
            whole_number(self.snapshot_every, "snapshot_every", 1)
        whole_number(self.copies, "copies", 1)
        if not isinstance(self.rescue, (str, os.PathLike, type(None))):
            raise InputError(f"rescue must be the path of a folder, not {self.rescue!r}.")


class AtMost(int):
    """The default of `Sites.sync_every`. It reads as a number, and lets sites merge sooner."""


@dataclass(frozen=True)
class Sites:
    """Groups of ranks that each train the whole model, and merge it when they are in contact.

    A site offers its changes every `sync_every` of its own steps, with that `compression`. By
    default it does so as often as its link and a twentieth of its time allow. The
    outer optimizer is SGD with Nesterov momentum; a rate of 1 without momentum is plain averaging.
    """

    ranks: Sequence[Sequence[int]]
    sync_every: int = AtMost(50)
    _: KW_ONLY
    compression: str | None = "int8"
    outer_lr: float = 0.7
    outer_momentum: float = 0.5

    def __post_init__(self) -> None:
        sites = tuple(
            tuple(sorted(whole_number(rank, "A rank", 0) for rank in listed(site, "A site")))
            for site in listed(self.ranks, "ranks")
        )
        everyone = sorted(rank for site in sites for rank in site)
        if not (sites and all(sites) and everyone == list(range(len(everyone)))):
            raise InputError(
                f"The sites are {list(map(list, sites))}. Put each rank of the job into exactly "
                "one, as in [[0, 1], [2]]."
            )
        object.__setattr__(self, "ranks", sites)
        whole_number(self.sync_every, "sync_every", 1)
        checked_compression(self.compression)
        if not (isinstance(self.outer_lr, (int, float)) and 0 < self.outer_lr <= 2):
            raise InputError(f"outer_lr is {self.outer_lr!r}. Give a number above 0, up to 2.")
        if not (isinstance(self.outer_momentum, (int, float)) and 0 <= self.outer_momentum < 1):
            raise InputError(f"outer_momentum is {self.outer_momentum!r}. Give 0 or more, below 1.")


class HybridPipelinePlanningAlgorithm(str, Enum):
    """The planners of `HybridPipelineParallel`: the exact one, and edge-cloud-space."""

    exact = "exact"
    ecs = "ecs"

    def __str__(self) -> str:
        return self.value


@dataclass
class PipelineConfiguration:
    """The settings of a `PipelineParallel`.

    `split_points` are the first layers of the stages after the first, as numbers or names.
    """

    split_points: Sequence[int | str] | None
    num_microbatches: int
    microbatch_sample: Any
    loss_fn: Callable[[Any, Any], Any]
    loss_weight: Callable[[Any], Any] | None = None
    compression: str | None = None

    def __post_init__(self) -> None:
        if self.split_points is not None:
            self.split_points = list(listed(self.split_points, "split_points"))
        whole_number(self.num_microbatches, "num_microbatches", 1)
        checked_compression(self.compression)


@dataclass
class HybridPipelineConfiguration:
    """The settings of a `HybridPipelineParallel`, whose `planner` chooses the stages."""

    planner: HybridPipelinePlanningAlgorithm | str
    num_microbatches: int
    microbatch_sample: Any
    loss_fn: Callable[[Any, Any], Any]
    loss_weight: Callable[[Any], Any] | None = None
    compression: str | None = None

    def __post_init__(self) -> None:
        names = [planner.value for planner in HybridPipelinePlanningAlgorithm]
        self.planner = HybridPipelinePlanningAlgorithm(one_of(self.planner, "planner", names))
        whole_number(self.num_microbatches, "num_microbatches", 1)
        checked_compression(self.compression)
