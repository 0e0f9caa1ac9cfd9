"""A two-stage GPT on two cores: LoftNN beside torch.distributed.pipelining, on the same cut.

venv/bin/python benchmarks/two_stages.py
"""

import copy
import operator
import os
import random
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import loftnn
from loftnn.launch.local import run_ranks
from loftnn.recipes.gpt import GPT, SIZES, next_character_loss

VOCABULARY, ROWS, LENGTH, CUT_BLOCK = 96, 48, 64, 3
MICROBATCHES = (4, 8, 16)
ROUNDS = 15
# Page faults are erratic in a virtual machine, so both systems keep the memory that they free.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
}


class FirstHalf(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.tokens, self.positions = model.tokens, model.positions
        self.blocks = model.blocks[:CUT_BLOCK]

    def forward(self, characters):
        return self.blocks(self.tokens(characters) + self.positions(torch.arange(LENGTH)))


def with_pipelining(model, batch, microbatches, schedule_class):
    rank = dist.get_rank()
    part = (
        nn.Sequential(model.blocks[CUT_BLOCK:], model.norm, model.head)
        if rank
        else FirstHalf(model)
    )
    stage = pipelining.PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule = schedule_class(stage, microbatches, loss_fn=next_character_loss)
    optimizer = torch.optim.AdamW(part.parameters())

    def step():
        optimizer.zero_grad()
        if rank:
            schedule.step(target=batch[1])
        else:
            schedule.step(batch[0])
        optimizer.step()

    return step


def with_loftnn(model, batch, microbatches):
    plan = loftnn.Plan(
        [loftnn.Stage(0, [0]), loftnn.Stage(f"blocks.{CUT_BLOCK}", [1])], microbatches
    )
    trainer = loftnn.Trainer(
        model, next_character_loss, torch.optim.AdamW, sample=batch, plan=plan, device="cpu"
    )
    return lambda: trainer.step(*batch)


def measure():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = GPT(SIZES["small"], VOCABULARY, tied=False)
    batch = tuple(torch.randint(VOCABULARY, (2, ROWS, LENGTH)))
    steps = {}
    for count in MICROBATCHES:
        steps["LoftNN", count] = with_loftnn(copy.deepcopy(model), batch, count)
        for schedule in (pipelining.Schedule1F1B, pipelining.ScheduleGPipe):
            steps[schedule.__name__, count] = with_pipelining(
                copy.deepcopy(model), batch, count, schedule
            )
    seconds = {key: [] for key in steps}
    for number in range(1 + ROUNDS):  # in turns, so that a slow minute hits all alike
        shuffle = random.Random(number).random
        for key, step in sorted(steps.items(), key=lambda item: (item[0][1], shuffle())):
            dist.barrier()
            start = time.perf_counter()
            step()
            dist.barrier()
            seconds[key].append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        for count in MICROBATCHES:
            row = {name: times[1:] for (name, n), times in seconds.items() if n == count}
            figures = "  ".join(f"{name} {statistics.median(t):.2f} s" for name, t in row.items())
            ours = row.pop("LoftNN")
            speed_up = min(statistics.median(map(operator.truediv, t, ours)) for t in row.values())
            print(f"{count:2} microbatches: {figures}  speed-up {speed_up:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    if loftnn.is_available():
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]])
        measure()
    else:
        os.environ.update(ENVIRONMENT)
        sys.exit(run_ranks([sys.executable, __file__], 2))
