"""One training script for DDP, DeepSpeed, Horovod and LoftNN's own data parallelism."""

from typing import Any

from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError
from loftnn.strategies.base import TorchDistributedStrategy
from loftnn.strategies.builtin import LoftStrategy, NonDistributedStrategy, TorchDDPStrategy
from loftnn.strategies.with_deepspeed import DeepSpeedStrategy
from loftnn.strategies.with_horovod import HorovodStrategy

__all__ = [
    "DeepSpeedStrategy",
    "HorovodStrategy",
    "LoftStrategy",
    "NonDistributedStrategy",
    "TorchDDPStrategy",
    "TorchDistributedStrategy",
    "distributed_resources_available",
    "get_strategy",
]

_KINDS = (
    NonDistributedStrategy,
    TorchDDPStrategy,
    DeepSpeedStrategy,
    HorovodStrategy,
    LoftStrategy,
)


def distributed_resources_available() -> bool:
    """Whether a launcher has started this process as one of several."""
    return ProcessConfiguration.from_env().world_size > 1


def get_strategy(name: str, **options: Any) -> TorchDistributedStrategy:
    """Builds the strategy with that name: none, ddp, deepspeed, horovod or loft."""
    for kind in _KINDS:
        if kind.name == str(name).strip().lower():
            return kind(**options)
    names = ", ".join(kind.name for kind in _KINDS)
    raise InputError(f"There is no strategy {name!r}. Choose among {names}.")
