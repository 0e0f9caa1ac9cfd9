"""Fine-tuning pretrained models: LoftNN beside one device, DDP and torch's pipeline schedules.

venv/bin/python benchmarks/pretrained.py [CLUSTER/MODEL[/CODEC]...] [--systems NAME...] [--rounds N]

Results stay in build/bench/. Delete that folder to search anew for the best schedule.
The system Before is the LoftNN of the checkout that the variable BEFORE names.
"""

import argparse
import functools
import itertools
import json
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import bounds
import hub_models
import numpy as np
import systems
import torch
import torch.distributed as dist
from slow_links import RESULTS, cluster_file, emulate, in_turn, keep, result_file, say
from torch.distributed import pipelining
from turns import System, earlier_source

import loftnn
from loftnn.trees import tensors_in
from loftnn.units import format_table

CELLS = [f"{c}/{m}" for c in ("edge", "continuum") for m in ("smol", "lora", "t5", "vit")]
CELLS[6:6] = ["continuum/lora/int8", "continuum/lora/int4", "continuum/lora-x4"]
SYSTEMS = ("One device", "DDP", "Pipelining", "Before")  # each beside LoftNN
V_SHAPED = ("ZBVZeroBubble", "DualPipeV")
HOPELESS_SECONDS = 60  # a system whose bytes alone need longer is not run


def model_and_codec(cell):
    return (*cell.split("/"), None)[1:3]


def as_tuple(values):
    return values if isinstance(values, tuple) else (values,)


def facts_of(model_name):
    """Each unit's seconds, and the bytes of gradients, of those that units share, and of a cut."""
    work = hub_models.workload(model_name)
    seconds = np.full(len(work.units), np.inf)
    for _ in range(3):
        values = tuple(x[:2] for x in tensors_in(work.batch[0]))
        for n, unit in work.units.items():
            start, results = time.thread_time(), as_tuple(unit(*values))
            seconds[n] = min(seconds[n], time.thread_time() - start)
            values = tuple(x.detach() for x in results)
    total = sum(p.nbytes for p in work.model.parameters() if p.requires_grad)
    tied = sum(p.nbytes for p in tied_parameters(work))
    return {
        "units": list(seconds),
        "gradient_bytes": total,
        "tied_bytes": tied,
        "cut_bytes": bounds.cut_bytes(work),
    }


def tied_parameters(work):
    first, *_, last = (set(unit.parameters()) for unit in work.units.values())
    return [parameter for parameter in first & last if parameter.requires_grad]


def balanced_cuts(seconds, speeds, owners):
    """Cuts for stages on the ranks `owners`, so that the busiest ranks have the least to do."""

    def loads(cuts):
        parts = [part.sum() for part in np.split(np.array(seconds), cuts)]
        return sorted(np.bincount(owners, parts) / speeds, reverse=True), max(parts)

    count = len(owners)
    cuts = [n * len(seconds) // count for n in range(1, count)]
    while True:
        moved = (
            np.add(cuts, steps).tolist()
            for steps in itertools.product((-1, 0, 1), repeat=count - 1)
        )
        best = min((c for c in moved if np.diff([0, *c, len(seconds)]).min() > 0), key=loads)
        if loads(best) >= loads(cuts):
            return cuts
        cuts = best


class Chain(torch.nn.ModuleList):
    def forward(self, *values):
        for unit in self:
            values = as_tuple(unit(*values))
        return values if values[1:] else values[0]


def owners_for(schedule, ranks):
    return [*range(ranks), *reversed(range(ranks) if schedule in V_SHAPED else ())]


def torch_pipelining(work, schedule, microbatches, cuts):
    rank, ranks, units = dist.get_rank(), dist.get_world_size(), list(work.units.values())
    owners = owners_for(schedule, ranks)
    spans = enumerate(itertools.pairwise((0, *cuts, len(units))))
    own = {n: Chain(units[a:b]) for n, (a, b) in spans if owners[n] == rank}
    stages = [
        pipelining.PipelineStage(m, n, len(owners), torch.device("cpu")) for n, m in own.items()
    ]
    run = getattr(pipelining, f"Schedule{schedule}")(
        stages if schedule in V_SHAPED else stages[0], microbatches, loss_fn=work.loss_fn
    )
    parameters = torch.nn.ModuleList(own.values()).parameters()
    optimizer = systems.adamw([{"params": [p for p in parameters if p.requires_grad]}])
    inputs = tensors_in(work.batch[0]) if rank == 0 else []
    target = work.batch[1] if rank == owners[-1] else None

    def step():
        optimizer.zero_grad()
        run.step(*inputs, target=target, return_outputs=False)
        optimizer.step()

    return step


def search(new_system, result, cluster, rows):
    """The best schedule at one number of microbatches, and then its best number."""
    speeds, tried, system = [member.speed for member in cluster.members], {}, new_system()

    def seconds(setting):
        if str(setting) not in tried:
            system.build(torch_pipelining, *setting)
            tried[str(setting)] = system.seconds(1)
            say(f"{setting}: {tried[str(setting)]:.2f} s")
        return tried[str(setting)]

    counts = [n for n in (6, 8, 4, 12, 24) if rows % n == 0 and n >= 2 * len(speeds)] or [rows]
    # With one stage on a rank, the gradient of a tied weight would have to cross the cluster.
    schedules = V_SHAPED if result["tied_bytes"] else (*V_SHAPED, "1F1B")
    cuts = {
        s: balanced_cuts(result["units"], speeds, owners_for(s, len(speeds))) for s in schedules
    }
    best = min(([s, counts[0], cuts[s]] for s in schedules), key=seconds)
    best = min(([best[0], count, best[2]] for count in counts[:3]), key=seconds)
    system.close()
    return best


def measure(cell, names, rounds):
    """On each device. Two systems at a time stay in memory: LoftNN, and one to compare with."""
    cluster, (model_name, codec) = loftnn.Cluster.load(cluster_file(cell)), model_and_codec(cell)
    ranks, result = range(len(cluster.members)), json.loads(result_file(cell).read_text())
    workload = functools.partial(hub_models.workload, model_name)
    new_system = functools.partial(System, workload, ranks)
    if "Pipelining" in names and "schedule" not in result:
        result["schedule"] = search(new_system, result, cluster, hub_models.ROWS[model_name])
        keep(cell, result)
    result["ddp_bound"] = result["gradient_bytes"] / cluster.bytes_per_second.min()
    builds = {
        "One device": (systems.one_device, max(ranks, key=lambda r: cluster.members[r].speed)),
        "DDP": (systems.ddp, False),
        "Pipelining": (torch_pipelining, *result.get("schedule", ())),
        "Before": (systems.with_loftnn, None, codec),
    }
    ours = new_system()
    plan = ours.build(systems.with_loftnn, None, codec)
    say(plan.explanation)
    ours.seconds(2)  # the heap still grows
    result["predicted"] = plan.predicted_step_seconds
    for name in names:
        if name == "DDP" and result["ddp_bound"] > HOPELESS_SECONDS / 2:
            continue
        other = new_system(name == "Before")
        if plan := other.build(*builds[name]):
            say(plan.explanation)
        other.seconds(1)
        turns = min(rounds, 3) if name in ("DDP", "Pipelining") else rounds
        result["pairs"][name] = [(other.seconds(1), ours.seconds(1)) for _ in range(turns)]
        other.close()
        keep(cell, result)


def report(cells):
    rows, errors = [], []
    for cell in cells:
        result = json.loads(result_file(cell).read_text())
        cluster = loftnn.Cluster.load(cluster_file(cell))
        # Each ratio is from its own turns, and all times are scaled to those beside one device.
        ratios = {
            name: statistics.median(a / b for a, b in pairs)
            for name, pairs in result["pairs"].items()
        }
        alone, together = zip(*result["pairs"]["One device"], strict=True)
        ours = statistics.median(together)
        times = {name: f"{ratio * ours:.2f}" for name, ratio in ratios.items()}
        times.setdefault("DDP", f"over {result['ddp_bound']:.0f}")
        lone = ratios["One device"] * ours
        _, codec = model_and_codec(cell)
        least, resource = bounds.bound(cluster, lone, result["cut_bytes"][codec or "exact"])
        limit = lone / least
        peers = [ratios[name] for name in ("DDP", "Pipelining") if name in ratios]
        errors.append(result["predicted"] / ours - 1)
        rows.append(
            [
                cell,
                *(times.get(name, "") for name in SYSTEMS),
                " ".join(map(str, result.get("schedule", ())[:2])),
                f"{ours:.2f}",
                f"{ratios['One device']:.2f}",
                f"{min(peers):.2f}" if peers else "",
                f"{ratios['One device'] / limit:.0%}",
                resource,
                f"{min(alone) / min(together) / limit:.0%}",
                f"{errors[-1]:+.0%}",
            ]
        )
    headings = ["Schedule", "LoftNN", "Over one device", "Over peers", "Of the bound"]
    headings += ["Set by", "By best steps", "Prediction"]
    print(format_table(["Seconds a step", *SYSTEMS, *headings], rows))
    print(f"The median error of the prediction is {statistics.median(map(abs, errors)):.0%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", metavar="CLUSTER/MODEL[/CODEC]")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS)
    parser.add_argument("--rounds", type=int, default=5, help="0 reports the last results")
    arguments = parser.parse_args()
    if unknown := set(arguments.cells) - set(CELLS):
        parser.error(f"there is no cell {min(unknown)}. Choose among {', '.join(CELLS)}")
    if "Before" in (arguments.systems or ()):
        earlier_source()
    torch.set_num_threads(1)
    if loftnn.is_available():
        sys.exit(measure(arguments.cells[0], arguments.systems, arguments.rounds))
    RESULTS.mkdir(parents=True, exist_ok=True)
    for cell in (arguments.cells or CELLS) if arguments.rounds else ():
        model_name, codec = model_and_codec(cell)
        if not result_file(cell).exists():
            with ProcessPoolExecutor(1) as apart:  # this process would keep the model's memory
                facts = apart.submit(facts_of, model_name).result()  # and downloads it
            result_file(cell).write_text(json.dumps({**facts, "pairs": {}}))
        print(f"\n{cell}", flush=True)
        usual = SYSTEMS[:1] if codec else SYSTEMS[:3]  # the peers are in the cell without a codec
        chosen = in_turn(cell, arguments.systems or usual, SYSTEMS)
        emulate(cell, __file__, cell, f"--rounds={arguments.rounds}", "--systems", *chosen)
    report(arguments.cells or CELLS)
