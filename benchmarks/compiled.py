"""What torch.compile gains on the emulated edge cluster, on one device and under LoftNN's plan.

venv/bin/python benchmarks/compiled.py [MODEL]
"""

import statistics
import sys
import time

import hub_models
import systems
import torch
from slow_links import emulate, say
from turns import System

import loftnn

ROUNDS = 7


def workload(name, compiled):
    work = systems.workload(name) if name == "gpt" else hub_models.workload(name)
    if compiled:
        work.model = torch.compile(work.model)
    return work


def measure(name):
    for title, build in {
        "One device": (systems.one_device, 0),
        "LoftNN": (systems.with_loftnn,),
    }.items():
        plain, compiled = (System(lambda c=c: workload(name, c), range(2)) for c in (False, True))
        plan, start = plain.build(*build), time.perf_counter()
        compiled.build(*build, *filter(None, [plan]))
        start = time.perf_counter() - start
        gains = [plain.seconds(1) / compiled.seconds(1) for _ in range(ROUNDS + 2)][2:]
        say(f"{title}: {statistics.median(gains):.2f} times as fast, after {start:.0f} s")
        plain.close(), compiled.close()


if __name__ == "__main__":
    torch.set_num_threads(1)
    name = sys.argv[1] if sys.argv[1:] else "gpt"
    if loftnn.is_available():
        sys.exit(measure(name))
    workload(name, False)  # downloads it
    emulate("edge", __file__, name)
