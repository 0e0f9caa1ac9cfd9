"""What each rank tells all others at the end of a batch, and what they conclude from that."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from loftnn.comm.call import Call
from loftnn.errors import InputError
from loftnn.plan import Plan, homes_of, replicas_of, row_shares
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
    busy_seconds: float = 0.0  # for each microbatch, in all its stages
    delivery_seconds: Sequence[tuple[int, float]] = ()  # to each rank that it has sent to
    doubts: Sequence[Sequence[Any]] = ()  # each a `Doubt` about the loss of a piece
    signatures: Sequence[int] = ()  # of how the pieces' losses were computed
    has_hooks: bool = False  # on parameters
    trainable: int | None = None  # this and the rest are digests
    optimizer: int | None = None
    loaded: str | None = None
    written: str = ""


class Result(NamedTuple):
    """How a batch ended. All but `outputs` is the same on every rank."""

    loss: float | None
    loss_dtype: torch.dtype
    gradient_norm: float  # of this batch's gradients, if it was asked for
    outputs: Any
    statuses: list[Sequence[Any]]  # for each status source, by rank
    losses: list[Sequence[Any]]  # of all pieces of the step so far


def exchange(
    call: Call, own: Summary, plan: Plan, optimizer: Mapping[str, str] | None
) -> list[Summary]:
    """Every rank calls this, and gets the summaries of all. Raises if replicas disagree.

    `optimizer` is the description that this rank's summary has the digest of.
    """
    summaries = [Summary(*found) for found in call.exchange(own)]
    for stage in plan.stages:
        for field, meaning, remedy in _SAME_ON_REPLICAS:
            if len({getattr(summaries[rank], field) for rank in row_shares(stage)}) > 1:
                raise InputError(
                    f"{format_ranks(stage.ranks).capitalize()} hold one stage, but differ in "
                    f"the {meaning}. {remedy}"
                )
        if len({summaries[rank].optimizer for rank in row_shares(stage)}) > 1:
            found = call.exchange(optimizer or {})
            for (low, high), topic in itertools.product(
                itertools.pairwise(sorted(row_shares(stage))),
                dict.fromkeys(itertools.chain(*found)),
            ):
                first, second = (found[rank].get(topic, "none") for rank in (low, high))
                if found[low] and found[high] and first != second:
                    raise InputError(
                        f"Ranks {low} and {high} hold one stage, but differ in {topic}: {first} on "
                        f"rank {low}, {second} on rank {high}. Pass the same on every rank."
                    )
    return summaries


def gradient_norm(squared_norms: Sequence[float], plan: Plan) -> float:
    """The norm over all stages. Replicas count once, and each shard counts."""
    homes = (plan.stages[home] for home in dict.fromkeys(homes_of(plan)))
    counted = (stage.ranks if stage.shard else stage.ranks[:1] for stage in homes)
    return math.sqrt(sum(squared_norms[rank] for ranks in counted for rank in ranks))


def fitting_in_flight(summaries: Sequence[Summary], plan: Plan) -> tuple[int, ...] | None:
    """The microbatches that would have kept each stage busy. None if a rank tells no time."""
    groups = replicas_of(plan)
    busy = [max(summaries[rank].busy_seconds for rank in ranks) for ranks in groups]
    if not math.isfinite(sum(busy)):
        return None

    def one_way(senders: Sequence[int], receivers: Sequence[int]) -> float:
        found = (entry for sender in senders for entry in summaries[sender].delivery_seconds)
        return max((seconds for peer, seconds in found if peer in receivers), default=0.0)

    hops = [one_way(a, b) + one_way(b, a) for a, b in itertools.pairwise(groups)]
    most = _MOST_IN_FLIGHT_FOR_EACH_STAGE * len(busy)
    return tuple(min(count, most) for count in in_flight_for(busy, hops))
