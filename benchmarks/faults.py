"""What faults cost, on the emulated edge cluster.

venv/bin/python benchmarks/faults.py outages [SECONDS...]   from a link's return to the next step
venv/bin/python benchmarks/faults.py churn [KILLS] [lora]   snapshots, kills and restarts
venv/bin/python benchmarks/faults.py slowing                one device gets three times slower
"""

import functools
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import hub_models
import systems
import torch

import loftnn
from loftnn.recipes.language import LanguageRecipe
from loftnn.recovery.snapshotter import Snapshotter

CLUSTER = Path(__file__).parent / "clusters" / "edge.toml"
PERIOD_SECONDS, DOWN_SECONDS, FIRST_KILL_SECONDS = 300, 60, 60
RANK = int(os.environ.get("RANK", 0))


def inflict(fault):
    Path(os.environ["LOFTNN_FAULTS"]).write_text(fault + "\n")


def new_trainer(model="gpt", **options):
    work = (systems if model == "gpt" else hub_models).workload(model)
    optimizer = functools.partial(torch.optim.AdamW, fused=True)
    trainer = loftnn.Trainer(work.model, work.loss_fn, optimizer, sample=work.batch, **options)
    return trainer, functools.partial(trainer.step, *work.batch)


def timed(step):
    start = time.monotonic()
    step()
    return time.monotonic() - start


def outages(_folder, *lengths):
    torch.manual_seed(0)
    recipe, mended = LanguageRecipe("tiny", None, 8, 0), []
    plan = loftnn.Plan([loftnn.Stage(0, [0]), loftnn.Stage("blocks.2", [1])], 2)
    batch = next(recipe.batches())
    trainer = loftnn.Trainer(
        recipe.model, recipe.loss_fn, torch.optim.AdamW, sample=batch, plan=plan
    )

    def cut(seconds):
        inflict("cut 0 1")
        time.sleep(seconds)
        mended.append(time.monotonic())
        inflict("mend 0 1")

    def outage_after_outage():
        for seconds in map(float, lengths or (10, 10, 60)):
            time.sleep(1.3)
            cut(seconds)
            steps = trainer.steps
            while trainer.steps == steps:
                time.sleep(0.01)
            print(f"Out for {seconds:g} s: a step ends {time.monotonic() - mended[-1]:.2f} s later")
        trainer.request_stop()

    if RANK == 0:
        threading.Thread(target=outage_after_outage, daemon=True).start()
    while not trainer.should_stop:
        trainer.step(*batch)


def churn(folder, most_kills=2, model="gpt"):
    """The devices are killed in turn, and start again a minute later."""
    file = Path(folder) / "events"

    def write(kind, *values):
        with file.open("a") as stream:
            print(json.dumps([kind, time.monotonic(), *values]), file=stream)

    handler = logging.Handler()
    handler.emit = lambda record: "goes on" in record.msg and write("restored")
    logging.getLogger("loftnn").addHandler(handler)
    logging.getLogger("loftnn").addHandler(logging.StreamHandler())
    trainer, step = new_trainer(model, recovery=loftnn.Recovery())
    if not file.exists() and RANK == 0:
        write("start")
    snapshots = trainer._engine.hook(Snapshotter).snapshots
    while not trainer.should_stop:
        before, seconds = max(snapshots.kept, default=0), timed(step)
        if trainer.ranks[0] != RANK:
            continue
        copying = snapshots.pending is not None or before != max(snapshots.kept, default=0)
        write("step", seconds, len(trainer.ranks), copying)
        events = list(map(json.loads, file.read_text().splitlines()))
        kills, elapsed = sum(e[0] == "kill" for e in events), time.monotonic() - events[0][1]
        if elapsed > FIRST_KILL_SECONDS + kills * PERIOD_SECONDS:
            write("kill" if (more := kills < int(most_kills)) else "end")
            inflict(f"kill {kills % 2}") if more else trainer.request_stop()


def report_churn(folder):
    events = list(map(json.loads, (Path(folder) / "events").read_text().splitlines()))
    steps = [event[1:] for event in events if event[0] == "step"]
    kills = [event[1] for event in events if event[0] == "kill"]
    clean = {
        n: [(at, s) for at, s, ranks, copying in steps if ranks == n and not copying]
        for n in (1, 2)
    }

    def usual(moment, ranks):
        """From the nearest steps without a snapshot, since the machine's own speed wanders."""
        nearest = sorted(clean[ranks], key=lambda found: abs(found[0] - moment))[:7]
        return statistics.median(seconds for _, seconds in nearest)

    calm = [
        (at, s, copying) for at, s, ranks, copying in steps if ranks == 2 and s < 2 * usual(at, 2)
    ]
    extra = sum(seconds - usual(at, 2) for at, seconds, copying in calm if copying)
    print(f"Snapshots cost {extra / sum(seconds for _, seconds, _ in calm):.1%} of the throughput")
    for kill in kills:
        restored = next(e[1] for e in events if e[0] == "restored" and e[1] > kill)
        caught_up = next(at for at, *_ in steps if at > restored)
        print(
            f"A kill: training in {restored - kill:.1f} s, a new step in {caught_up - kill:.1f} s"
        )
    end = next(event[1] for event in events if event[0] == "end")
    moments = [kills[0] + second for second in range(int(end - kills[0]))]
    up = (1 if any(0 <= now - kill < DOWN_SECONDS for kill in kills) else 2 for now in moments)
    possible = sum(1 / usual(now, ranks) for now, ranks in zip(moments, up, strict=True))
    done = sum(kills[0] < at <= end for at, *_ in steps)
    print(f"{done} steps are {done / possible:.1%} of what the devices that were up could do")


def restart_the_killed(folder, process):
    file, restarted = Path(folder) / "events", 0
    while process.poll() is None:
        time.sleep(0.5)
        lines = file.read_text().splitlines() if file.exists() else []
        kills = [json.loads(line)[1] for line in lines if line.startswith('["kill"')]
        if kills[restarted:] and time.monotonic() > kills[restarted] + DOWN_SECONDS:
            Path((Path(folder) / "pipe").read_text()).write_text(f"restart {restarted % 2}\n")
            restarted += 1


def slowing(_folder):
    trainer, step = new_trainer()
    before, first = statistics.median(timed(step) for _ in range(8)), trainer.plan
    if RANK == 0:
        inflict("slow 1 3")
    start = time.monotonic()
    slowed = [timed(step)]
    while trainer.plan == first and len(slowed) < 60:
        slowed.append(timed(step))
    noticed, steps = (
        time.monotonic() - start,
        {"its new plan": step, "a fresh plan": new_trainer()[1]},
    )
    for cut in ("blocks.4", "blocks.4.mlp_norm", "blocks.5"):
        plan = loftnn.Plan([loftnn.Stage(0, [0]), loftnn.Stage(cut, [1])], 8)
        steps[f"a cut at {cut}"] = new_trainer(plan=plan)[1]
    rounds = [{name: timed(found) for name, found in steps.items()} for _ in range(6)][1:]
    if RANK == 0:
        print(f"A step: {before:.2f} s, and {min(slowed[1:]):.2f} s slowed. After {noticed:.0f} s:")
        for name in steps:
            ratio = statistics.median(found["its new plan"] / found[name] for found in rounds)
            seconds = statistics.median(found[name] for found in rounds)
            print(f"  {name}: {seconds:.2f} s; the new plan takes {ratio:.2f} times that")


if __name__ == "__main__":
    case = {"outages": outages, "churn": churn, "slowing": slowing}[sys.argv[1]]
    if loftnn.is_available():
        (Path(sys.argv[2]) / "pipe").write_text(os.environ["LOFTNN_FAULTS"])
        sys.exit(case(*sys.argv[2:]))
    with tempfile.TemporaryDirectory() as name:
        emulate = [sys.executable, "-m", "loftnn", "emulate", CLUSTER, "--", sys.executable]
        command = [*emulate, __file__, sys.argv[1], name, *sys.argv[2:]]
        if "lora" in sys.argv:
            hub_models.workload("lora")  # the devices cannot download it
        environment = {**os.environ, **systems.ENVIRONMENT, "HF_HUB_OFFLINE": "1"}
        with subprocess.Popen(command, env=environment) as emulator:
            restart_the_killed(name, emulator)
        if case is churn:
            report_churn(name)
        sys.exit(emulator.returncode)
