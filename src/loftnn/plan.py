"""A plan: which ranks run which layers, on how many microbatches."""

import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from loftnn.errors import PlanError

Planner = Literal["auto", "ecs"]
Parallelism = Literal["none", "data", "pipeline", "hybrid"]


def whole_number(value: Any, name: str, least: int) -> int:
    """`value` as an int, or an error that says what `name` takes."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least:
        return operator.index(value)
    raise PlanError(f"{name} must be a whole number of {least} or more, not {value!r}.")


def listed(values: Any, name: str) -> tuple[Any, ...]:
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        raise PlanError(f"{name} must be a list, such as [{values!r}], not {values!r}.")
    return tuple(values)


def one_of(value: Any, name: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise PlanError(f"{name} must be one of {', '.join(choices)}; it is {value!r}.")
    return choices[choices.index(value)]


@dataclass(frozen=True)
class Stage:
    """The layers from `start` (a layer number or a module name) up to the next stage.

    Each of `ranks` holds a replica and takes its relative share of every microbatch. `in_flight`
    is the most microbatches that are between forward and backward; None follows the link times.
    """

    start: int | str
    ranks: Sequence[int]
    shares: Sequence[float] | None = None
    in_flight: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.start, str):
            object.__setattr__(self, "start", whole_number(self.start, "A stage's start", 0))
        ranks = tuple(whole_number(rank, "A rank", 0) for rank in listed(self.ranks, "ranks"))
        if not ranks:
            raise PlanError(f"The stage that starts at {self.start!r} has no rank. Give it one.")
        shares = (1,) * len(ranks) if self.shares is None else listed(self.shares, "shares")
        if len(shares) != len(ranks):
            raise PlanError(
                f"The stage that starts at {self.start!r} has {len(ranks)} ranks and "
                f"{len(shares)} shares. Give one share for each rank, or none for equal shares."
            )
        for rank, share in zip(ranks, shares, strict=True):
            if not (isinstance(share, numbers.Real) and 0 < float(share) < math.inf):
                raise PlanError(
                    f"Rank {rank} has a share of {share!r}. A share is a number above 0; "
                    "to give a rank nothing, leave it out of the stage."
                )
        if self.in_flight is not None:
            object.__setattr__(self, "in_flight", whole_number(self.in_flight, "in_flight", 1))
        object.__setattr__(self, "ranks", ranks)
        object.__setattr__(self, "shares", shares)


@dataclass(frozen=True)
class Plan:
    """Stages in order, and the number of microbatches that a batch is split into."""

    stages: Sequence[Stage]
    num_microbatches: int = 1
    predicted_step_seconds: float | None = field(default=None, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        stages = listed(self.stages, "stages")
        if not stages or not all(isinstance(stage, Stage) for stage in stages):
            raise PlanError("stages must be a list of one or more loftnn.Stage.")
        seen: dict[int, int] = {}
        for number, stage in enumerate(stages):
            for rank in stage.ranks:
                if rank in seen:
                    raise PlanError(
                        f"Rank {rank} is listed in stage {seen[rank]} and again in stage {number}. "
                        "List each rank once."
                    )
                seen[rank] = number
        object.__setattr__(self, "stages", stages)
        count = whole_number(self.num_microbatches, "num_microbatches", 1)
        object.__setattr__(self, "num_microbatches", count)


def shares_of(stage: Stage) -> Sequence[float]:
    assert stage.shares is not None  # filled in when the stage was made
    return stage.shares


def stage_of(plan: Plan, rank: int) -> int | None:
    """The number of the stage that `rank` holds; None if the plan leaves it out."""
    return next((n for n, stage in enumerate(plan.stages) if rank in stage.ranks), None)


@dataclass(frozen=True)
class PlanOptions:
    """How to search for a plan.

    `parallelism` narrows the search: "none" is rank 0 alone, "data" is one stage on all ranks,
    and "pipeline" is one stage for each rank.
    """

    planner: str = "auto"
    num_microbatches: int | None = None
    parallelism: str = field(default="hybrid", kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "planner", one_of(self.planner, "planner", get_args(Planner)))
        one_of(self.parallelism, "parallelism", get_args(Parallelism))
        if self.num_microbatches is not None:
            whole_number(self.num_microbatches, "num_microbatches", 1)
