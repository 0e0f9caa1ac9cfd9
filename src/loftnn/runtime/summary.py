"""What each rank tells all others at the end of a batch, and what they conclude from that."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from loftnn.comm.call import Call
from loftnn.errors import InputError
from loftnn.plan import Plan, replicas_of, row_shares
from loftnn.planning.schedule import in_flight_for
from loftnn.units import format_ranks

_MOST_IN_FLIGHT_FOR_EACH_STAGE = 4  # where no planner has checked the memory
# What the replicas of a stage must agree on: a field of the summary, its meaning, and the remedy.
_SAME_ON_REPLICAS = (
    ("trainable", "trainable parameters", "Freeze the same on every rank."),
    ("loaded", "state that load_state_dict gave them", "Load it on every rank."),
    (
        "written",
        "parameters that forward writes to, as Embedding(max_norm=) does",
        "Give that stage a single rank.",
    ),
)


class Summary(NamedTuple):
    """One rank's account of a batch. Every field is JSON."""

    inputs: Any = None  # checksums
    statuses: Sequence[Any] = ()
    losses: Sequence[Sequence[Any]] = ()
    loss_dtype: str = "float32"
    squared_norm: float = 0.0
    busy_seconds: float = 0.0  # for each microbatch
    delivery_seconds: Sequence[float] = ()  # to the stage before, and to the stage after
    trainable: int | None = None  # this and the next two are digests
    loaded: str | None = None
    written: str = ""


class Result(NamedTuple):
    """How a batch ended. All but `outputs` is the same on every rank."""

    loss: float | None
    loss_dtype: torch.dtype
    gradient_norm: float  # of this batch's gradients, if it was asked for
    outputs: Any
    statuses: list[Sequence[Any]]  # for each status source, by rank


def exchange(call: Call, own: Summary, plan: Plan) -> list[Summary]:
    """Every rank calls this, and gets the summaries of all. Raises if replicas disagree."""
    summaries = [Summary(*found) for found in call.exchange(own)]
    for stage in plan.stages:
        for field, meaning, remedy in _SAME_ON_REPLICAS:
            if len({getattr(summaries[rank], field) for rank in row_shares(stage)}) > 1:
                raise InputError(
                    f"{format_ranks(stage.ranks).capitalize()} hold one stage, but differ in "
                    f"the {meaning}. {remedy}"
                )
    return summaries


def gradient_norm(summaries: Sequence[Summary], plan: Plan) -> float:
    """The norm over all stages. Replicas count once, and each shard counts."""
    counted = (stage.ranks if stage.shard else stage.ranks[:1] for stage in plan.stages)
    return math.sqrt(sum(summaries[rank].squared_norm for ranks in counted for rank in ranks))


def fitting_in_flight(summaries: Sequence[Summary], plan: Plan) -> tuple[int, ...] | None:
    """The microbatches that would have kept each stage busy. None if a rank tells no time."""
    by_stage = [[summaries[rank] for rank in ranks] for ranks in replicas_of(plan)]
    busy = [max(summary.busy_seconds for summary in found) for found in by_stage]
    if not math.isfinite(sum(busy)):
        return None
    back, ahead = (
        [max(s.delivery_seconds[way] for s in found) for found in by_stage] for way in (0, 1)
    )
    hops = [there + home for there, home in zip(ahead, back[1:], strict=False)]
    most = _MOST_IN_FLIGHT_FOR_EACH_STAGE * len(busy)
    return tuple(min(count, most) for count in in_flight_for(busy, hops))
