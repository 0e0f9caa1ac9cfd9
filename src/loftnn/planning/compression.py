"""Choosing the links that code exactly, and those that compress."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

from loftnn.plan import Plan
from loftnn.planning.cost_model import Problem
from loftnn.planning.network import CODED, COMPRESSED, compressible_links, links_of
from loftnn.planning.schedule import Op
from loftnn.planning.simulator import Simulator, simulated_seconds

Group = set[tuple[int, int]]

_LEAST_GAIN = 1.005  # a loss of precision must buy more than this
_MOST_TRIALS = 12


def with_compression(plan: Plan, problem: Problem) -> Plan:
    """The plan with exact coding where it pays, and likewise compression if the options allow any.

    It starts from the links that either makes quicker, and drops those that the step never waits
    for. All links from one stage to another go together, and so do those of a sum.
    """
    cost_model, compression = problem.cost_model, problem.options.compression
    if not (compression or cost_model.network.slow.any()):
        return replace(plan, coded_links=[])
    simulator = Simulator(plan, cost_model, problem.rows)
    coded, compressed = (defaultdict[tuple[int, int], Group](set) for _ in range(2))
    for rank, (op, _, _, peer, *stages), *_ in simulator.run().transfers:
        mode, ends = cost_model.network.modes[rank, peer], (stages[0], stages[1])
        if mode & CODED:
            coded[ends].add((rank, peer))
        if mode & COMPRESSED and op in (Op.SEND, Op.SEND_GRADIENT):
            compressed[ends].add((rank, peer))
    for number, route in simulator.routes.items():
        if slow := {link for link in links_of(route) if cost_model.sums.slow[link]}:
            coded[number, number] = slow
        lossy = set(compressible_links(route))
        if any(cost_model.sums.modes[link] & COMPRESSED for link in lossy):
            compressed[number, number] = lossy
    plan = replace(plan, compression=compression, coded_links=[*set().union(*coded.values())])
    if compression:
        plan = _needed(plan, problem, "compressed_links", [*compressed.values()], _LEAST_GAIN)
    return _needed(plan, problem, "coded_links", [*coded.values()], 1.0)


def _needed(plan: Plan, problem: Problem, field: str, groups: list[Group], gain: float) -> Plan:
    """The plan with the links of those groups in `field`, less any that do not bring `gain`."""

    def simulated(links: Group) -> Plan:
        changes: dict[str, Any] = {field: [*links]}
        tried = replace(plan, **changes)
        return replace(tried, predicted_step_seconds=simulated_seconds(tried, problem))

    best = simulated(set().union(*groups))
    enough = gain * (best.predicted_step_seconds or 0.0)
    for links in groups[:_MOST_TRIALS]:
        without = simulated(set(getattr(best, field)) - links)
        if (without.predicted_step_seconds or math.inf) <= enough:
            best = without
    return best
