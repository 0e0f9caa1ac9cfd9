"""A two-stage GPT on two cores: LoftNN beside torch.distributed.pipelining, on the same cut.

venv/bin/python benchmarks/two_stages.py
"""

import operator
import os
import random
import statistics
import sys
import time

import systems
import torch.distributed as dist

import loftnn
from loftnn.host import usable_cores
from loftnn.launch.local import run_ranks

CUT = "blocks.3"
MICROBATCHES = (4, 8, 16)
ROUNDS = 5


def measure(count):
    plan = loftnn.Plan([loftnn.Stage(0, [0]), loftnn.Stage(CUT, [1])], count)
    steps = {"LoftNN": systems.with_loftnn(systems.workload("gpt"), plan)}
    for schedule in ("1F1B", "GPipe"):
        work = systems.workload("gpt")
        cuts = [list(work.units).index(CUT)]
        steps[schedule] = systems.torch_pipelining(work, cuts, count, schedule)
    seconds = {name: [] for name in steps}
    for number in range(1 + ROUNDS):  # in turns, so that a slow minute hits all alike
        for name in random.Random(number).sample(list(steps), len(steps)):
            dist.barrier()
            start = time.perf_counter()
            steps[name]()
            dist.barrier()
            seconds[name] += [time.perf_counter() - start] * bool(number)
    figures = "  ".join(f"{name} {statistics.median(t):.2f} s" for name, t in seconds.items())
    ours = seconds.pop("LoftNN")
    speed_up = min(statistics.median(map(operator.truediv, t, ours)) for t in seconds.values())
    if dist.get_rank() == 0:
        print(f"{count:2} microbatches: {figures}  speed-up {speed_up:.2f}")


if __name__ == "__main__":
    if not loftnn.is_available():
        os.environ.update(systems.ENVIRONMENT, OMP_NUM_THREADS="1")
        sys.exit(run_ranks([sys.executable, __file__], 2))
    os.sched_setaffinity(0, [usable_cores()[int(os.environ["RANK"])]])
    dist.init_process_group("gloo")
    for microbatches in MICROBATCHES:
        measure(microbatches)
    dist.destroy_process_group()
