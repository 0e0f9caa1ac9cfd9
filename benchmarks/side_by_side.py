"""How much of the compute limit this machine can give: two plain steps at once, beside one alone.

venv/bin/python benchmarks/side_by_side.py [MODEL]
"""

import statistics
import sys

import hub_models
import systems
import torch
import torch.distributed as dist
from first_steps import timed
from slow_links import emulate, say

import loftnn

ROUNDS = 7

if __name__ == "__main__":
    torch.set_num_threads(1)
    work = hub_models.workload(name := sys.argv[1] if sys.argv[1:] else "smol")
    if not loftnn.is_available():
        del work  # it has been downloaded
        sys.exit(emulate("edge", __file__, name))
    dist.init_process_group("gloo")
    step = systems.plain_step(work.model, work.batch, work.loss_fn)
    step(), step()
    alone = step if dist.get_rank() == 0 else list
    paces = [timed(alone) / timed(step) for _ in range(ROUNDS)]
    say(
        f"Beside a busy core, a core has {statistics.median(paces):.0%} of its speed "
        f"({min(paces):.0%} to {max(paces):.0%})."
    )
