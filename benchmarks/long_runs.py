"""What only shows over many steps, for a GPT in two stages on the Python language reference.

venv/bin/python benchmarks/long_runs.py loss    validation loss with and without int8
venv/bin/python benchmarks/long_runs.py drift   step time and memory over 2,000 steps
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch

import loftnn
from loftnn.launch.local import run_ranks
from loftnn.recipes.language import LanguageRecipe

STEPS, WINDOW = 2000, 400


def loss():
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder) / "plan.json"
        loftnn.Plan([loftnn.Stage(0, [0]), loftnn.Stage("blocks.3", [1])], 2).save(plan)
        train = [sys.executable, "-m", "loftnn", "train", "gpt", "--model=small", "--nproc=2"]
        train += ["--steps=500", "--batch-size=8", f"--plan={plan}"]
        for options in ([], ["--compression=int8"]):
            lines = subprocess.check_output([*train, *options], text=True).splitlines()
            print(*options or ["exact"], *(line for line in lines if line.startswith("Validation")))


def drift():
    """On 3 ranks, with a replicated stage, tied weights and compression."""
    if not loftnn.is_available():
        sys.exit(run_ranks([sys.executable, __file__, "drift"], 3))
    torch.manual_seed(0)
    recipe = LanguageRecipe("tiny", None, 16, 0)
    batches, process, seconds = recipe.batches(), psutil.Process(), []
    trainer = loftnn.Trainer(
        recipe.model,
        recipe.loss_fn,
        torch.optim.AdamW,
        sample=next(batches),
        plan=loftnn.Plan([loftnn.Stage(0, [0, 1]), loftnn.Stage("blocks.2", [2])], 2),
        compression="int8",
        device="cpu",
    )
    rank = loftnn.ProcessConfiguration.from_env().rank
    for batch in itertools.islice(batches, STEPS):
        start = time.perf_counter()
        trainer.step(*batch)
        seconds.append(time.perf_counter() - start)
        if not trainer.steps % WINDOW:
            sys.stdout.write(
                f"step {trainer.steps:4}, rank {rank}: "
                f"{1000 * statistics.median(seconds[-WINDOW:]):.1f} ms a step, "
                f"{process.memory_info().rss >> 20} MiB, {threading.active_count()} threads\n"
            )


if __name__ == "__main__":
    {"loss": loss, "drift": drift}[sys.argv[1]]()
