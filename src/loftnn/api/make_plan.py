"""`make_plan`: planning in one process, for the devices of a cluster file."""

from typing import Any

from torch import nn

from loftnn.cluster import Cluster
from loftnn.engine.planner import with_global_ranks
from loftnn.engine.problems import problem_for, solve
from loftnn.errors import PlanError
from loftnn.graph.quantized import exposed
from loftnn.graph.state import ModelState
from loftnn.measure.optimizers import OptimizerFactory
from loftnn.plan import Plan, PlanOptions
from loftnn.planning.search import seconds_of
from loftnn.runtime.loss import Loss


def make_plan(
    model: nn.Module,
    sample: tuple[Any, Any],
    cluster: Cluster,
    options: PlanOptions | None = None,
    loss_fn: Loss | None = None,
    optimizer: OptimizerFactory | None = None,
) -> Plan:
    """Plans for `cluster` in this process, for batches like `sample`. The model may be on meta.

    It assumes AdamW, and a softmax over the outputs as the loss, unless told. A plan never spans a
    link that is only up at times: it is for the fastest site that has data.
    """
    options = options or PlanOptions()
    if not isinstance(cluster, Cluster) or not isinstance(options, PlanOptions):
        raise PlanError("make_plan takes (model, (X, Y), loftnn.Cluster, loftnn.PlanOptions).")
    if options.cluster not in (None, cluster):
        raise PlanError("The options name another cluster than make_plan was given. Drop theirs.")
    with exposed(model):
        return _best_plan(ModelState(model), sample, cluster, options, loss_fn, optimizer)


def _best_plan(
    state: ModelState,
    sample: tuple[Any, Any],
    cluster: Cluster,
    options: PlanOptions,
    loss_fn: Loss | None,
    optimizer: OptimizerFactory | None,
) -> Plan:
    sites, plans = cluster.sites(), []
    with_data = [site for site in sites if any(cluster.members[rank].data for rank in site)]
    for ranks in (sites := with_data or sites):
        try:
            problem = problem_for(
                state, sample, cluster.of_ranks(ranks), options, loss_fn, optimizer
            )
            plans.append(with_global_ranks(solve(problem, state), ranks))
        except PlanError:
            if ranks is sites[-1] and not plans:
                raise
    return min(plans, key=seconds_of)
