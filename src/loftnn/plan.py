"""A plan: which ranks run which layers, on how many microbatches."""

import json
import math
import numbers
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from typing import Any, Literal, get_args

from loftnn import schemas
from loftnn.cluster import Cluster
from loftnn.errors import InputError, PlanError
from loftnn.files import PathLike, read_settings, write_text
from loftnn.units import parse_bytes

Planner = Literal["auto", "exact", "ecs"]
Parallelism = Literal["none", "data", "pipeline", "hybrid"]
AllReduce = Literal["auto", "ring", "star", "backend"]
Compression = Literal["bf16", "int8", "int4", "sparse"]

_LINKS = ("compressed_links", "coded_links")
BUCKET_BYTES = 2 << 20  # replicas sum their gradients in parts of about this size


def whole_number(value: Any, name: str, least: int) -> int:
    """`value` as an int of at least `least`, or an error that says what `name` takes."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least:
        return operator.index(value)
    raise PlanError(f"{name} must be a whole number of {least} or more, not {value!r}.")


def listed(values: Any, name: str) -> tuple[Any, ...]:
    """An iterable other than a string as a tuple, or an error that says what `name` takes."""
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        raise PlanError(f"{name} must be a list, such as [{values!r}], not {values!r}.")
    return tuple(values)


def one_of(value: Any, name: str, choices: Sequence[str]) -> str:
    """The choice that equals `value`, or an error that lists what `name` takes."""
    if value not in choices:
        raise PlanError(f"{name} must be one of {', '.join(choices)}; it is {value!r}.")
    return choices[choices.index(value)]


def positive_norm(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not value > 0:
        raise InputError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def checked_plan(plan: Any) -> "Plan | PlanOptions":
    if not (plan is None or isinstance(plan, (Plan, PlanOptions))):
        raise PlanError(f"plan must be a loftnn.Plan, a loftnn.PlanOptions or None, not {plan!r}.")
    return plan or PlanOptions()


def checked_compression(value: Any) -> str | None:
    return None if value is None else one_of(value, "compression, if any,", get_args(Compression))


def checked_all_reduce(value: Any, compression: str | None) -> str:
    if one_of(value, "all_reduce", get_args(AllReduce)) == "backend" and compression:
        raise PlanError("all_reduce='backend' cannot compress. Use 'auto', 'ring' or 'star'.")
    return str(value)


@dataclass(frozen=True)
class Stage:
    """The layers from `start` (a layer number or a module name) up to the next stage.

    Each of `ranks` holds a replica and takes its relative share of every microbatch. `budget` is
    the fraction of activations that is kept; the rest is recomputed in backward. `in_flight` is
    the most microbatches between forward and backward, and `deferred` the number whose weight
    gradients wait until the end of the step. None leaves either to the executor.

    With `shard`, the shares are of each `Linear`'s output features instead. The first rank holds
    all else, and takes all samples.
    """

    start: int | str
    ranks: Sequence[int]
    shares: Sequence[float] | None = None
    budget: float = 1.0
    shard: bool = False
    _: KW_ONLY
    in_flight: int | None = None
    deferred: int | None = None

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
        if not (isinstance(self.budget, numbers.Real) and 0 <= float(self.budget) <= 1):
            raise PlanError(
                f"The stage that starts at {self.start!r} has a budget of {self.budget!r}. Give "
                "the fraction of activations to keep, from 0 to 1."
            )
        if not isinstance(self.shard, bool):
            raise PlanError(f"shard must be True or False, not {self.shard!r}.")
        for name, least in (("in_flight", 1), ("deferred", 0)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(getattr(self, name), name, least))
        shares = tuple(int(share) if share == int(share) else float(share) for share in shares)
        vars(self).update(ranks=ranks, shares=shares, budget=float(self.budget))


@dataclass(frozen=True)
class Plan:
    """Stages in order, and the number of microbatches that a batch is split into.

    A rank may hold several stages. Two stages have the same ranks, or none in common.

    With `compression`, the (sender, receiver) pairs in `compressed_links` compress, or all if that
    is None. Those in `coded_links` use exact coding, or the slow ones if that is None.
    `channels_last` stores the weights of convolutions in that layout.
    A planner adds its predictions, its `explanation`, and a fingerprint of the `model`.
    """

    stages: Sequence[Stage]
    num_microbatches: int = 1
    all_reduce: str = "auto"
    _: KW_ONLY
    compression: str | None = None
    compressed_links: Sequence[tuple[int, int]] | None = None
    coded_links: Sequence[tuple[int, int]] | None = field(default=None, compare=False)
    channels_last: bool = False
    predicted_step_seconds: float | None = field(default=None, compare=False)
    predicted_peak_bytes: Mapping[int, int] | None = field(default=None, compare=False)
    model: str | None = field(default=None, compare=False, repr=False)
    explanation: str | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        stages = listed(self.stages, "stages")
        if not stages or not all(isinstance(stage, Stage) for stage in stages):
            raise PlanError("stages must be a list of one or more loftnn.Stage.")
        _check_sharing(stages)
        count = whole_number(self.num_microbatches, "num_microbatches", 1)
        vars(self).update(stages=stages, num_microbatches=count)
        checked_all_reduce(self.all_reduce, checked_compression(self.compression))
        if not isinstance(self.channels_last, bool):
            raise PlanError(f"channels_last must be True or False, not {self.channels_last!r}.")
        ranks = set(ranks_of(self))
        for name in _LINKS:
            if (given := getattr(self, name)) is not None:
                links = sorted({_link(link, ranks, name) for link in listed(given, name)})
                object.__setattr__(self, name, tuple(links))

    def save(self, path: PathLike) -> None:
        """Writes the plan as JSON."""
        write_text(path, json.dumps(to_json(self), indent=2) + "\n")

    @classmethod
    def load(cls, path: PathLike) -> "Plan":
        """Reads a plan that `save` wrote."""
        try:
            return from_json(json.loads(read_settings(path)), path)
        except (json.JSONDecodeError, RecursionError) as error:
            raise PlanError(
                f"{path} is not a saved plan: {error}. Write it with Plan.save."
            ) from None
        except InputError as error:
            raise PlanError(str(error)) from None


def _check_sharing(stages: Sequence[Stage]) -> None:
    first: dict[int, int] = {}
    for number, stage in enumerate(stages):
        if len(set(stage.ranks)) < len(stage.ranks):
            raise PlanError(f"Stage {number} has the ranks {[*stage.ranks]}. List each rank once.")
        for other in {first.setdefault(rank, number) for rank in stage.ranks} - {number}:
            theirs = stages[other]
            shared = (
                f"Stages {other} and {number} share rank {min({*theirs.ranks} & {*stage.ranks})}"
            )
            if set(theirs.ranks) != set(stage.ranks):
                raise PlanError(
                    f"{shared}, but one has {[*theirs.ranks]} and the other {[*stage.ranks]}. Give "
                    "them the same ranks, or none in common."
                )
            if theirs.shard or stage.shard:
                raise PlanError(f"{shared}, and one is sharded. Give that one ranks of its own.")


def _link(link: Any, ranks: Collection[int], name: str) -> tuple[int, int]:
    is_pair = isinstance(link, Sequence) and len(link) == 2
    if not (is_pair and all(isinstance(r, numbers.Real) and r in ranks for r in link)):
        raise PlanError(f"{name} has {link!r}. Give pairs of the plan's ranks: (sender, receiver).")
    return int(link[0]), int(link[1])


def codec_between(plan: Plan, sender: int, receiver: int, in_sum: bool = False) -> str | None:
    """The compression that the plan uses on that link, if any: for activations, or in a sum."""
    if plan.compression == "sparse" and not in_sum:
        return None
    chosen = plan.compressed_links is None or (sender, receiver) in plan.compressed_links
    return plan.compression if chosen and sender != receiver else None


def to_json(plan: Plan) -> dict[str, Any]:
    explanation = (plan.explanation or "").splitlines()
    return {"format_version": schemas.PLAN_FORMAT, **asdict(plan), "explanation": explanation}


def from_json(data: Any, source: PathLike) -> Plan:
    """The plan in what `to_json` gave. Errors name `source` as the place that it came from."""
    fields = schemas.validated(schemas.PlanFile, data, source, schemas.PLAN_FORMAT).model_dump()
    del fields["format_version"]
    fields["stages"] = [Stage(**stage) for stage in fields["stages"]]
    return Plan(**{**fields, "explanation": "\n".join(fields["explanation"]) or None})


def shares_of(stage: Stage) -> Sequence[float]:
    """A stage's `shares`, which are never None once it is made."""
    assert stage.shares is not None  # filled in when the stage was made
    return stage.shares


def row_shares(stage: Stage) -> dict[int, float]:
    """The ranks that take samples, with their shares: the replicas, or a sharded stage's first."""
    if stage.shard:
        return {stage.ranks[0]: 1}
    return dict(zip(stage.ranks, shares_of(stage), strict=True))


def replicas_of(plan: Plan) -> list[list[int]]:
    """For each stage, the ranks that take samples."""
    return [list(row_shares(stage)) for stage in plan.stages]


def ranks_of(plan: Plan) -> list[int]:
    """The ranks that the plan uses, in the order of its stages."""
    return list(dict.fromkeys(rank for stage in plan.stages for rank in stage.ranks))


def renumbered(plan: Plan, numbers: Mapping[int, int]) -> Plan:
    """The plan with each rank replaced by its entry in `numbers`."""
    if all(old == new for old, new in numbers.items()):
        return plan
    peaks, links = plan.predicted_peak_bytes, dict[str, Any]()
    for name in _LINKS:
        links[name] = (given := getattr(plan, name)) and [
            (numbers[a], numbers[b]) for a, b in given
        ]
    return replace(
        plan,
        stages=[replace(stage, ranks=[numbers[r] for r in stage.ranks]) for stage in plan.stages],
        **links,
        predicted_peak_bytes=peaks and {numbers[r]: n for r, n in peaks.items() if r in numbers},
    )


def stages_of(plan: Plan, rank: int) -> list[int]:
    """The numbers of the stages that `rank` holds; none if the plan leaves it out."""
    return [number for number, stage in enumerate(plan.stages) if rank in stage.ranks]


def homes_of(plan: Plan) -> list[int]:
    """For each stage, its home: the first stage on the same ranks.

    What those ranks do once for all their stages, such as summing gradients, counts as the home's.
    """
    first: dict[int, int] = {}
    return [first.setdefault(min(stage.ranks), n) for n, stage in enumerate(plan.stages)]


def memory_limit_bytes(limit: Any, name: str) -> int | None:
    """Parses a memory limit: bytes, or text such as "2 GiB". Errors call it `name`."""
    if limit is None:
        return None
    if isinstance(limit, str) and limit.strip().isdecimal():
        limit = int(limit)
    if isinstance(limit, numbers.Real) and not isinstance(limit, bool):
        if not 1 << 20 <= float(limit) < math.inf:
            raise PlanError(f'{name} is {limit} bytes. Give at least 1 MiB, such as "2 GiB".')
        return int(float(limit))
    try:
        return parse_bytes(limit)
    except ValueError as error:
        raise PlanError(f"{name}: {error}.") from None


@dataclass(frozen=True)
class PlanOptions:
    """How to search for a plan.

    `memory_limit` is this rank's, in bytes or such as "2 GiB". A `cluster` takes the place of
    measuring speeds and links. `parallelism` narrows the search: "none" is one device alone,
    "data" is one stage on all ranks, and "pipeline" is one stage for each rank. `compression` is
    used on the links where it pays.
    """

    planner: str = "auto"
    num_microbatches: int | None = None
    memory_limit: int | str | None = None
    cluster: Cluster | None = None
    use_ambp: bool = True
    _: KW_ONLY
    parallelism: str = "hybrid"
    compression: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "planner", one_of(self.planner, "planner", get_args(Planner)))
        one_of(self.parallelism, "parallelism", get_args(Parallelism))
        checked_compression(self.compression)
        memory_limit_bytes(self.memory_limit, "memory_limit")
        if self.num_microbatches is not None:
            whole_number(self.num_microbatches, "num_microbatches", 1)
        if not (self.cluster is None or isinstance(self.cluster, Cluster)):
            raise PlanError(f"cluster must come from loftnn.Cluster.load, and is {self.cluster!r}.")
        if not isinstance(self.use_ambp, bool):
            raise PlanError(f"use_ambp must be True or False, not {self.use_ambp!r}.")
