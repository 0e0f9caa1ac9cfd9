"""Predicted and measured peak memory of a GPT on 3 local ranks, under a limit for each.

venv/bin/python benchmarks/memory.py [CASE...]
"""

import os
import sys

import torch
import torch.distributed as dist

import loftnn
from loftnn.launch.local import run_ranks
from loftnn.process_memory import peak_bytes
from loftnn.recipes.gpt import GPT, GPTSize, next_character_loss

LIMIT = 1200 << 20
VOCABULARY, STEPS = 96, 2
DEEP = GPTSize(blocks=12, width=192, heads=6, context=128)
WIDE = GPTSize(blocks=12, width=1728, heads=12, context=16)
# The model, the rows of a batch, the options, and the number of ranks.
CASES = {
    "one-process": (DEEP, 240, None, 1),
    "planned": (DEEP, 240, {}, 3),
    "recomputed": (DEEP, 240, {"num_microbatches": 2}, 3),
    "refused": (DEEP, 240, {"num_microbatches": 2, "use_ambp": False}, 3),
    "large-weights": (WIDE, 8, {"memory_limit": 1600 << 20}, 6),
}


def initialise(module):
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()


def optimizer_for(size):
    return lambda named: (
        torch.optim.AdamW(named, 1e-4) if size is DEEP else torch.optim.SGD(named, 0.01)
    )


def measure(name):
    size, rows, options, ranks = CASES[name]
    torch.manual_seed(0)
    batch = tuple(torch.randint(VOCABULARY, (2, rows, size.context)))
    with torch.device("meta"):
        model = GPT(size, VOCABULARY, tied=False)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    plan = None if options is None else loftnn.PlanOptions(**{"memory_limit": LIMIT, **options})
    first = loftnn.ProcessConfiguration.from_env().rank == 0
    if first:
        limit = f", limit {plan.memory_limit >> 20} MiB" if plan else ""
        print(f"\n{name}: {weights >> 20} MiB of weights{limit}", flush=True)
    try:
        trainer = loftnn.Trainer(
            model,
            next_character_loss,
            optimizer_for(size),
            sample=batch,
            plan=plan,
            weights=initialise,
            device="cpu",
        )
    except loftnn.PlanError as error:
        return first and print(error)
    losses = [round(trainer.step(*batch), 3) for _ in range(STEPS)]
    peaks = [torch.zeros(1, dtype=torch.long) for _ in range(ranks)]
    dist.all_gather(peaks, torch.tensor([peak_bytes(torch.device("cpu"))]))
    if first:
        print(trainer.plan.explanation or "", f"Losses: {losses}", sep="\n")
        for rank, peak in enumerate(map(int, peaks)):
            line = f"rank {rank}: peak {peak >> 20} MiB"
            if predicted := (trainer.plan.predicted_peak_bytes or {}).get(rank):
                line += f", predicted {predicted >> 20} MiB ({peak / predicted - 1:+.1%})"
            print(line)


if __name__ == "__main__":
    if loftnn.is_available():
        measure(sys.argv[1])
    else:
        os.environ["OMP_NUM_THREADS"] = "1"
        for case in sys.argv[1:] or CASES:
            if status := run_ranks([sys.executable, __file__, case], CASES[case][3]):
                sys.exit(status)
