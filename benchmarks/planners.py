"""How good and how quick the planners are, on the measured costs of real models.

venv/bin/python benchmarks/planners.py quality    ecs beside exact on random clusters
venv/bin/python benchmarks/planners.py time       search time by cluster size, and its plot
"""

import multiprocessing
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torchvision

import loftnn
from loftnn.cluster import Member, dedicated_links
from loftnn.engine.problems import problem_for
from loftnn.graph.state import ModelState
from loftnn.planning import exact
from loftnn.planning.cost_model import Capacity, CostModel, Problem
from loftnn.planning.search import find_plan
from loftnn.recipes.gpt import GPT, SIZES
from loftnn.tools.figures import COLOURS, new_figure, save

HERE = Path(__file__).parent
MEGABIT = 1e6 / 8
GIB = 2**30


def costs_of(name):
    with torch.device("meta"):
        model = GPT(SIZES["small"], 96) if name == "gpt" else torchvision.models.get_model(name)
    side = 224 if name == "resnet50" else 96
    inputs = (
        torch.zeros(48, 64, dtype=torch.long) if name == "gpt" else torch.zeros(48, 3, side, side)
    )
    cluster = loftnn.Cluster.load(HERE / "clusters" / "lan.toml")
    sample = (inputs, torch.zeros(48))
    return problem_for(ModelState(model), sample, cluster, loftnn.PlanOptions()).cost_model.costs


def priced(costs, speeds, memories, sites, rates, delays, data=()):
    """`rates` and `delays` are between sites."""
    members = [Member(f"device-{n}", speed, data=n in data) for n, speed in enumerate(speeds)]
    pairs = np.ix_(sites, sites)
    cluster = dedicated_links(members, rates[pairs], np.where(np.eye(len(sites)), 0, delays[pairs]))
    (kind,) = costs.timings
    capacities = [
        Capacity(kind, *pair, base_bytes=0.6 * GIB) for pair in zip(speeds, memories, strict=True)
    ]
    return CostModel(costs, cluster, capacities)


def random_cluster(costs, draw, count):
    inside, between = draw.choice([100, 1000, 10_000], 3), 10 ** draw.uniform(1, 3, (3, 3))
    near = np.eye(3, dtype=bool)
    return priced(
        costs,
        speeds=10 ** draw.uniform(-0.7, 0.6, count),
        memories=draw.choice([1, 2, 4, 16], count) * GIB,
        sites=draw.integers(0, draw.integers(1, 4), count),
        rates=np.where(near, inside, between) * MEGABIT,
        delays=np.where(near, 2e-4, draw.choice([0.002, 0.025])),
        data=[0] if draw.random() < 0.25 else (),
    )


def three_kinds(costs, count):
    """Half are small edge devices, a quarter edge servers, and a quarter in the cloud."""
    sites = np.searchsorted([0.5, 0.75], np.arange(count) / count, side="right")
    rates = np.array([[100, 100, 20], [100, 1000, 200], [20, 200, 10_000]]) * MEGABIT
    delays = np.array([[0.001, 0.001, 0.02], [0.001, 2e-4, 0.02], [0.02, 0.02, 1e-4]])
    speeds, memories = np.array([0.5, 2, 8])[sites], np.array([2, 8, 32])[sites] * GIB
    return priced(costs, speeds, memories, sites, rates, delays)


def search(cost_model, rows, planner):
    fresh = CostModel(cost_model.costs, cost_model.cluster, cost_model.capacities)
    start = time.perf_counter()
    plan = find_plan(Problem(fresh, rows, loftnn.PlanOptions(planner)))
    return plan, time.perf_counter() - start


def gap(costs, seed):
    """How much slower the plan of ecs is. None if nothing fits."""
    draw = np.random.default_rng(seed)
    cost_model = random_cluster(costs, draw, draw.integers(2, 9))
    best, plan = (search(cost_model, 48, planner)[0] for planner in ("exact", "ecs"))
    assert (best is None) == (plan is None), seed
    return best and plan.predicted_step_seconds / best.predicted_step_seconds - 1


def quality(first_seed=0):
    models = [costs_of(name) for name in ("gpt", "resnet18", "resnet50")]
    cases = [(models[seed % 3], seed) for seed in range(int(first_seed), 200)]
    with multiprocessing.get_context("fork").Pool() as pool:
        gaps = [found for found in pool.starmap(gap, cases, 1) if found is not None]
    print(f"{len(gaps)} clusters have a plan. ecs is slower than exact by")
    print(f"{statistics.mean(gaps):.2%} on average and {max(gaps):.1%} at worst.")


def timing():
    costs, figure = costs_of("resnet50"), new_figure(6.5, 3.8)
    axes = figure.subplots()
    sizes = {"exact": range(2, exact.MOST_DEVICES + 1), "ecs": [2**power for power in range(1, 11)]}
    for colour, (planner, counts) in zip(COLOURS, sizes.items(), strict=False):
        medians = []
        for count in counts:
            cost_model, rows = three_kinds(costs, count), max(64, 8 * count)
            runs = [search(cost_model, rows, planner) for _ in range(3 if count > 16 else 1)]
            medians.append(statistics.median(seconds for _, seconds in runs))
            plan = runs[0][0]
            shape = [len(stage.ranks) for stage in plan.stages]
            print(f"{planner:5} {count:4} devices: {medians[-1]:5.2f} s, ranks by stage {shape}")
        axes.loglog(counts, medians, "o-", color=colour, label=planner)
    axes.set_xticks(sizes["ecs"], map(str, sizes["ecs"]))
    axes.set_yticks([0.5, 1, 2, 5, 10])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="Devices", ylabel="Seconds", title="Search time for ResNet-50")
    axes.grid(alpha=0.3)
    axes.legend()
    save(figure, HERE.parent / "docs" / "images" / "search-time.png")


if __name__ == "__main__":
    torch.set_num_threads(1)
    {"quality": quality, "time": timing}[sys.argv[1]](*sys.argv[2:])
