"""What a token costs: the same plan with and without one, in turns.

venv/bin/python benchmarks/secured.py [CLUSTER/MODEL...]
"""

import operator
import os
import secrets
import statistics
import sys

import systems
import torch
import torch.distributed as dist
from first_steps import timed
from slow_links import emulate, say

import loftnn

CELLS = ("edge/gpt", "edge/resnet", "lan/gpt", "lan/resnet")
ROUNDS = 12


def measure(cell):
    torch.set_num_threads(1)
    model = cell.partition("/")[2]
    secured = systems.with_loftnn(systems.workload(model))
    del os.environ["LOFTNN_TOKEN"]
    os.environ["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + 1)
    plain = systems.with_loftnn(systems.workload(model), plan := secured.trainer.plan)
    secured.trainer._engine.hooks.clear()  # it must keep that plan
    seconds = {plain: [], secured: []}
    for number in range(2 + ROUNDS):
        for step in list(seconds)[:: (-1) ** number]:
            seconds[step] += [timed(step)] * (number > 1)
    ratio = statistics.median(map(operator.truediv, *seconds.values()))
    took = [f"{statistics.median(found):.2f} s" for found in seconds.values()]
    say(
        f"{cell}, on {' > '.join(str(list(stage.ranks)) for stage in plan.stages)}: {took[0]} "
        f"plain, {took[1]} with a token, which has {ratio:.1%} of the speed"
    )
    dist.barrier()


if __name__ == "__main__":
    if loftnn.is_available():
        sys.exit(measure(sys.argv[1]))
    for cell in sys.argv[1:] or CELLS:
        emulate(cell, __file__, cell, LOFTNN_TOKEN=secrets.token_hex(32))
