"""LoftNN beside one device, DDP, torch's pipelining and DeepSpeed's, on emulated clusters.

venv/bin/python benchmarks/slow_links.py [CLUSTER/MODEL...] [--systems NAME...] [--rounds N]

Results and each peer's best settings stay in build/bench/. Delete that folder to search anew.
The system Before is the LoftNN of the checkout that the variable BEFORE names.
"""

import argparse
import functools
import itertools
import json
import operator
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import bounds
import numpy as np
import systems
import torch
from turns import System, earlier_source

import loftnn
from loftnn.tools.figures import COLOURS, GREY, new_figure, save
from loftnn.units import format_table

HERE = Path(__file__).parent
RESULTS = HERE.parent / "build" / "bench"
CLUSTERS = ("lan", "edge", "continuum", "starlink", "narrow", "thin")
WITHOUT_PEERS = ("narrow", "thin")
CELLS = [f"{cluster}/{model}" for cluster in CLUSTERS for model in ("gpt", "resnet")]
OURS = {"LoftNN": "exact", "int8": "int8", "int4": "int4"}
SYSTEMS = ("One device", "DDP", "DDP fp16", "Pipelining", "DeepSpeed", *OURS, "By hand", "Before")
# Systems in memory beside LoftNN. Stopping and continuing an idle one takes 2% of a core.
AT_ONCE = 2
CUTS_TRIED, MICROBATCHES = 3, (8, 4, 16, 24)
SLOW_SECONDS = 12  # where DDP needs longer for a step, that one step is its time
LABEL_BOX = {"color": "white", "pad": 0}


def promising_cuts(model_name, cluster):
    """(order, cuts) for a stage on each device, by the time of the busiest device or link."""
    work, rows = systems.workload(model_name), 8
    seconds, sizes = np.full(len(work.units), np.inf), np.zeros(len(work.units))
    for _ in range(7):  # the quickest of each unit, since one disturbed reading would skew the cuts
        x = work.batch[0][:rows]
        for n, unit in enumerate(work.units.values()):
            start, y = time.thread_time(), unit(x)
            seconds[n] = min(seconds[n], 3 * (time.thread_time() - start) * systems.ROWS / rows)
            sizes[n], x = y.nbytes * systems.ROWS / rows, y.detach()
    members, rates, found = cluster.members, cluster.bytes_per_second, {}
    holders = [rank for rank, member in enumerate(members) if member.data] or range(len(members))
    for order in itertools.permutations(range(len(members))):
        for cuts in itertools.combinations(range(1, len(seconds)), len(members) - 1):
            loads = [
                part.sum() / members[rank].speed
                for rank, part in zip(order, np.split(seconds, cuts), strict=True)
            ]
            for cut, (a, b) in zip(cuts, itertools.pairwise(order), strict=True):
                loads += [sizes[cut - 1] / rates[a, b], sizes[cut - 1] / rates[b, a]]
            if order[0] in holders:
                alike = (tuple(members[rank].speed for rank in order), cuts)
                found.setdefault(alike, (max(loads) + sum(loads) / 8, list(order), list(cuts)))
    return [entry[1:] for entry in sorted(found.values())[:CUTS_TRIED]]


def start(name, model_name, cluster, setting, processes):
    """A system that has taken its first step, and its plan. It reuses `processes`, by order."""
    ranks = range(len(cluster.members))
    alone = bounds.lone_rank(cluster)
    # Only the file can tell which device holds the data.
    options = loftnn.PlanOptions(cluster=cluster if cluster.members[alone].data else None)
    (order, cuts), *rest = setting or [(ranks, None)]
    if name == "By hand":
        names = list(systems.workload(model_name).units)
        stages = [loftnn.Stage(names[cut], [r]) for cut, r in zip([0, *cuts], order, strict=True)]
        if rest[1] == "data":
            stages = [loftnn.Stage(0, ranks, [member.speed for member in cluster.members])]
        order, options = ranks, loftnn.Plan(stages, rest[0], channels_last=True)
    if tuple(order) not in processes:
        workload = functools.partial(systems.workload, model_name)
        processes[tuple(order)] = System(workload, list(order), name == "Before")
    system = processes[tuple(order)]
    return system, system.build(
        *{
            "One device": (systems.one_device, alone),
            "DDP": (systems.ddp, False),
            "DDP fp16": (systems.ddp, True),
            "Pipelining": (systems.torch_pipelining, cuts, *rest),
            "DeepSpeed": (systems.deepspeed_pipeline, cuts, *rest),
            "LoftNN": (systems.with_loftnn, options),
            "int8": (systems.with_loftnn, options, "int8"),
            "int4": (systems.with_loftnn, options, "int4"),
            "By hand": (systems.with_loftnn, options),
            "Before": (systems.with_loftnn, options),
        }[name]
    )


def search(name, model_name, cluster, cuts):
    """Improves one setting at a time."""
    axes = [cuts, MICROBATCHES] + [["1F1B", "GPipe"]] * (name == "Pipelining")
    axes += [["pipeline"]] * (name == "By hand")
    best, tried, processes = [axis[0] for axis in axes], {}, {}

    def seconds(setting):
        if str(setting) not in tried:
            system, _ = start(name, model_name, cluster, setting, processes)
            first = system.seconds(1)
            hopeless = first > 1.15 * min(tried.values(), default=first)
            tried[str(setting)] = first if hopeless else min(first, system.seconds(1))
            say(f"{name} {setting}: {tried[str(setting)]:.2f} s")
        return tried[str(setting)]

    for place, axis in enumerate(axes):
        best = min(([*best[:place], value, *best[place + 1 :]] for value in axis), key=seconds)
    if name == "By hand" and cluster.bytes_per_second.min() == np.inf:
        best = min(best, [cuts[0], 1, "data"], key=seconds)
    for system in processes.values():
        system.close()
    return best


def say(text):
    if os.environ["RANK"] == "0":
        print(text, flush=True)


def result_file(cell):
    return RESULTS / f"{cell.replace('/', '-')}.json"


def cluster_file(cell):
    return HERE / "clusters" / f"{cell.partition('/')[0]}.toml"


def emulate(cell, *arguments, **variables):
    """Runs Python with `arguments` on each device of the cell's cluster, which has no hub."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for DeepSpeed's ninja
    given = {**os.environ, **systems.ENVIRONMENT, "PATH": path, "HF_HUB_OFFLINE": "1", **variables}
    launcher = [sys.executable, "-m", "loftnn", "emulate", cluster_file(cell), "--"]
    subprocess.run([*launcher, sys.executable, *arguments], check=True, env=given)


def in_turn(cell, names, order):
    """Those systems in that order, and one device if the cell's results still lack it."""
    measured = json.loads(result_file(cell).read_text())["pairs"].keys()
    return sorted({*names, *({"One device"} - measured)}, key=order.index)


def keep(cell, result):
    if os.environ["RANK"] == "0":
        result_file(cell).write_text(json.dumps(result))


def measure(cell, names, rounds):
    """On each device. The systems take turns with LoftNN, a few at a time."""
    cluster, model_name = loftnn.Cluster.load(cluster_file(cell)), cell.partition("/")[2]
    result = json.loads(result_file(cell).read_text())
    settings, pairs = result["settings"], result["pairs"]
    for name in names:  # before any system stays in memory
        if name in ("Pipelining", "DeepSpeed", "By hand") and name not in settings:
            settings[name] = search(name, model_name, cluster, result["cuts"])
            keep(cell, result)

    def started(name):
        system, plan = start(name, model_name, cluster, settings.get(name), {})
        if plan and plan.explanation:
            system.seconds(1)  # the heap still grows in the second step
            # At once, since the machine's speed changes while the other systems start.
            result["predicted"][name] = plan.predicted_step_seconds / system.seconds(3)
            say(f"{name}\n{plan.explanation}")
        return system

    def turn(name, system):
        if name.startswith("DDP"):
            return system.seconds(1)
        system.seconds(1)  # its caches and its TCP windows have gone cold
        return system.seconds(2)

    ours, others = started("LoftNN"), [name for name in names if name != "LoftNN"]
    for first in range(0, len(others), AT_ONCE):
        running = {name: started(name) for name in others[first : first + AT_ONCE]}
        pairs |= {name: [] for name in running}
        for _ in range(rounds):
            if not running:
                break
            own = turn("LoftNN", ours)
            for name in list(running):
                pairs[name].append((seconds := turn(name, running[name]), own))
                if name.startswith("DDP") and seconds > SLOW_SECONDS:
                    running.pop(name).close()
        for system in running.values():
            system.close()
        keep(cell, result)


def on_one_scale(pairs):
    """Each system's time in each round, had LoftNN always taken its median beside one device."""
    ours = statistics.median(own for _, own in pairs["One device"])
    seconds = {name: [ours * other / own for other, own in found] for name, found in pairs.items()}
    return {**seconds, "LoftNN": [ours] * max(map(len, pairs.values()))}


def speed_up(seconds, ours, peers):
    """The median ratio in a round, to the best of those peers."""
    ratios = [
        map(operator.truediv, seconds[peer], seconds[ours])
        for peer in peers
        if peer in seconds and ours in seconds
    ]
    return min(map(statistics.median, ratios), default=None)


def shown(value, form=".2f"):
    return "" if value is None else format(value, form)


def report(cells):
    times, ratios, shares, charted = [], [], [], {}
    for cell in cells:
        result = json.loads(result_file(cell).read_text())
        seconds, cluster = on_one_scale(result["pairs"]), loftnn.Cluster.load(cluster_file(cell))
        medians = charted[cell] = {n: statistics.median(found) for n, found in seconds.items()}
        for name in OURS.keys() & medians.keys():
            gain, alone = speed_up(seconds, name, ["One device"]), medians["One device"]
            least, resource = bounds.bound(cluster, alone, result["cut_bytes"][OURS[name]])
            medians["Limit"], _ = bounds.bound(cluster, alone, 0)
            error = f"{result['predicted'][name] - 1:+.0%}"
            share = f"{gain * least / alone:.0%}"
            shares.append([cell, OURS[name], shown(gain), shown(least), resource, share, error])
        times.append([cell, *(shown(medians.get(name)) for name in SYSTEMS)])
        pairs = [(name, ("DDP", "Pipelining")) for name in ("LoftNN", "int8")]
        pairs += [("LoftNN", SYSTEMS[:5]), ("LoftNN", ["By hand"]), ("LoftNN", ["Before"])]
        pairs += [("int4", ["int8"])]
        ratios.append([cell, *(shown(speed_up(seconds, *pair)) for pair in pairs)])
    print(format_table(["Seconds a step", *SYSTEMS], times), end="\n\n")
    headings = [
        "Over DDP, pipelining",
        "With int8",
        "Over all peers",
        "Over by hand",
        "Over before",
    ]
    print(format_table(["Speed-up", *headings, "int4 over int8"], ratios), end="\n\n")
    headings = ["Codec", "Over one device", "Bound", "Set by", "Of the bound", "Prediction"]
    print(format_table(["LoftNN", *headings], sorted(shares)))
    return charted


def draw(charted):
    figure, names = new_figure(11, 4.6), SYSTEMS[:7]
    grid = figure.subplots(2, len(charted) // 2, sharey=True).T.ravel()
    for axes, (cell, medians) in zip(grid, charted.items(), strict=True):
        rates = [systems.ROWS / medians[name] for name in names]
        bars = axes.barh(names, rates, color=[GREY] * 5 + [COLOURS[0], COLOURS[4]])
        axes.axvline(systems.ROWS / medians["Limit"], color=COLOURS[5], linestyle=":")
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8, bbox=LABEL_BOX)
        axes.set(title=cell.replace("/", ", "), ylim=(len(names) - 0.4, -0.6))
        axes.margins(x=0.2)
    figure.supxlabel(
        "Samples a second. The dotted line is the sum of the devices' speeds.", size=10
    )
    save(figure, HERE.parent / "docs" / "images" / "slow-links.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", metavar="CLUSTER/MODEL")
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
        if not result_file(cell).exists():
            cuts = promising_cuts(cell.partition("/")[2], loftnn.Cluster.load(cluster_file(cell)))
            sizes = bounds.cut_bytes(systems.workload(cell.partition("/")[2]))
            empty = {"settings": {}, "pairs": {}, "predicted": {}}
            result_file(cell).write_text(json.dumps({"cuts": cuts, "cut_bytes": sizes, **empty}))
        is_alone = cell.startswith(WITHOUT_PEERS)
        names = arguments.systems or (["One device", *OURS] if is_alone else SYSTEMS[:-1])
        names = in_turn(cell, names, ("One device", *OURS, "Before", *SYSTEMS))
        print(f"\n{cell}", flush=True)
        emulate(cell, __file__, cell, f"--rounds={arguments.rounds}", "--systems", *names)
    charted = report(arguments.cells or CELLS)
    if not (arguments.cells or arguments.systems):
        draw(
            {
                cell: medians
                for cell, medians in charted.items()
                if not cell.startswith(WITHOUT_PEERS)
            }
        )
