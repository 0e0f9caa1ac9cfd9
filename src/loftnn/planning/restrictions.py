"""What a plan must not do if training is to give the result of one process."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from loftnn.plan import Plan, PlanOptions, homes_of, replicas_of

_WHOLE_BATCH = "Training is exact with one microbatch, one rank a stage, and no accumulation."
_REMEDIES = {
    "microbatches": "Training is exact with one microbatch, and no accumulation.",
    "replicas": "Training is exact with one rank for each stage.",
    "single_rows": "Training is exact if every piece has two samples or more.",
    "graph": "Training is exact with one stage that neither recomputes nor shards.",
    "stages": "Training is exact with all stages on the same ranks.",
    "shards": "Training is exact without sharded stages.",
}


class Splits(NamedTuple):
    """The ways in which a plan divides the work on a batch."""

    microbatches: bool
    replicas: bool
    single_rows: bool
    graph: bool  # captured code runs in the place of the model
    stages: bool  # ranks hold different parameters
    shards: bool

    @classmethod
    def of(cls, plan: Plan) -> "Splits":
        first = plan.stages[0]
        return cls(
            plan.num_microbatches > 1,
            max(map(len, replicas_of(plan))) > 1,
            False,
            len(plan.stages) > 1 or first.budget < 1 or first.shard or bool(first.deferred),
            len(set(homes_of(plan))) > 1,
            any(stage.shard for stage in plan.stages),
        )


@dataclass(frozen=True)
class Restrictions:
    """For each of the `Splits`, why it would change the result, if it would. Each is a sentence."""

    microbatches: str | None = None
    replicas: str | None = None
    single_rows: str | None = None
    graph: str | None = None
    stages: str | None = None
    shards: str | None = None
    indivisible: bool = False  # the model does not even run on a part of the batch
    collective: str | None = None  # why all ranks must run the whole model equally often
    coupled: str | None = None  # why the loss must be computed once, on all outputs
    unchecked: str | None = None  # why nothing is known

    @classmethod
    def whole_batch(cls, cause: str, indivisible: bool = False) -> "Restrictions":
        return cls(cause, cause, indivisible=indivisible)

    @property
    def may_be_dropped(self) -> bool:
        """Whether there are any, and a plan that ignores them would at least run."""
        causes = (getattr(self, name) for name in _REMEDIES)
        return any(causes) and not (self.indivisible or self.collective)

    def under(self, options: PlanOptions) -> "Restrictions":
        """Without those that the script's own options rule out."""
        asked = {
            "microbatches": (options.num_microbatches or 1) > 1,
            "replicas": options.parallelism == "data",
            "graph": options.parallelism == "pipeline",
            "stages": options.parallelism == "pipeline",
        }
        dropped: dict[str, Any] = {name: None for name in asked if asked[name]}
        return self if self.indivisible else replace(self, **dropped)

    def __or__(self, other: "Restrictions") -> "Restrictions":
        names = (field.name for field in fields(self))
        return Restrictions(*(getattr(self, name) or getattr(other, name) for name in names))

    def objections(self, splits: Splits) -> list[str]:
        """Why the result under those splits is not exact, each cause with its remedy."""
        found = {}
        for name, remedy in _REMEDIES.items():
            if (cause := getattr(self, name)) and getattr(splits, name):
                is_whole = cause == self.microbatches == self.replicas
                found[cause] = f"{cause} {_WHOLE_BATCH if is_whole else remedy}"
        return list(found.values())
