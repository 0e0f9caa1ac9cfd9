"""LoftNN trains an unmodified PyTorch model across unequal devices and slow links."""

import importlib
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from loftnn.cluster import Cluster
from loftnn.configuration import (
    HybridPipelineConfiguration,
    PipelineConfiguration,
    ProcessConfiguration,
    Recovery,
    Sites,
    is_available,
)
from loftnn.errors import CheckpointError, InexactWarning, LoftError, PeerLostError, PlanError
from loftnn.plan import Plan, PlanOptions, Stage

if TYPE_CHECKING:
    from loftnn.api.context import ParallelContext
    from loftnn.api.data_parallel import DataParallel
    from loftnn.api.make_plan import make_plan
    from loftnn.api.pipeline_parallel import HybridPipelineParallel, PipelineParallel
    from loftnn.api.trainer import Trainer
    from loftnn.graph.layers import layers
    from loftnn.state.checkpoint import read_weights

__version__ = version("loftnn")
__all__ = [
    "CheckpointError",
    "Cluster",
    "DataParallel",
    "HybridPipelineConfiguration",
    "HybridPipelineParallel",
    "InexactWarning",
    "LoftError",
    "ParallelContext",
    "PeerLostError",
    "PipelineConfiguration",
    "PipelineParallel",
    "Plan",
    "PlanError",
    "PlanOptions",
    "ProcessConfiguration",
    "Recovery",
    "Sites",
    "Stage",
    "Trainer",
    "is_available",
    "layers",
    "make_plan",
    "read_weights",
]

# These import torch, which takes seconds that `loftnn --help` and the launcher can do without.
_HOMES = {
    "DataParallel": "loftnn.api.data_parallel",
    "HybridPipelineParallel": "loftnn.api.pipeline_parallel",
    "ParallelContext": "loftnn.api.context",
    "PipelineParallel": "loftnn.api.pipeline_parallel",
    "Trainer": "loftnn.api.trainer",
    "layers": "loftnn.graph.layers",
    "make_plan": "loftnn.api.make_plan",
    "read_weights": "loftnn.state.checkpoint",
}
_SUBMODULES = ("types", "worker_utils")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"loftnn.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'loftnn' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
