"""Choosing the links that compress."""

import math
from collections import defaultdict
from dataclasses import replace

from loftnn.plan import Plan
from loftnn.planning.cost_model import Problem
from loftnn.planning.network import compressible_links
from loftnn.planning.simulator import Simulator, simulated_seconds

_LEAST_GAIN = 1.005  # a loss of precision must buy more than this
_MOST_TRIALS = 12


def with_compression(plan: Plan, problem: Problem) -> Plan:
    """The plan with compression on the links where it pays, if the options allow any.

    It starts from the links that compression makes quicker, and drops those that the step never
    waits for. All links from one stage to another go together, and so do those of a sum.
    """
    if not problem.options.compression:
        return plan
    network = problem.cost_model.network
    simulator = Simulator(plan, problem.cost_model, problem.rows)
    groups: dict[tuple[int, int], set[tuple[int, int]]] = defaultdict(set)
    for span in simulator.run().transfers:
        if network.compressed[link := (span.rank, span.instruction.peer)]:
            groups[span.instruction.stage, span.instruction.peer_stage].add(link)
    for number, route in simulator.routes.items():
        if network.sum_cost(route).compressed:
            groups[number, number].update(compressible_links(route))

    def simulated(links: set[tuple[int, int]]) -> Plan:
        tried = replace(plan, compression=problem.options.compression, compressed_links=[*links])
        return replace(tried, predicted_step_seconds=simulated_seconds(tried, problem))

    best = simulated(set().union(*groups.values()))
    enough = _LEAST_GAIN * (best.predicted_step_seconds or 0.0)
    for links in list(groups.values())[:_MOST_TRIALS]:
        without = simulated(set(best.compressed_links or ()) - links)
        if (without.predicted_step_seconds or math.inf) <= enough:
            best = without
    return best
