"""What only shows over many steps, on the Python language reference.

venv/bin/python benchmarks/long_runs.py loss [MODEL...] [CODEC...]   validation loss, beside exact
venv/bin/python benchmarks/long_runs.py drift   step time and memory over 2,000 steps
"""

import itertools
import re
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
from loftnn.recipes.text import language_reference

STEPS, WINDOW = 2000, 400
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODECS = ("bf16", "int8", "int4", "sparse")
# Each with the layer at which it is cut.
COMMANDS = {
    "gpt": ["train", "gpt", "--model=small", "--batch-size=8", "blocks.3"],
    "lora": [
        *("finetune", SMOL, "--data=text.txt", "--lora=8", "--batch-size=4", "--max-length=48"),
        "base_model.model.model.layers.18",
    ],
}


def loss(*names):
    """Two stages on two ranks, or for sparse two replicas."""
    if unknown := set(names) - {*COMMANDS, *CODECS}:
        sys.exit(f"There is no {min(unknown)}. Choose among {', '.join([*COMMANDS, *CODECS])}.")
    models, codecs = ([n for n in known if n in names] or known for known in (COMMANDS, CODECS))
    for model in models:
        (*command, cut), losses = COMMANDS[model], {}
        for codec in ("exact", *codecs):
            stages = [loftnn.Stage(0, [0]), loftnn.Stage(cut, [1])]
            plan = (
                loftnn.Plan([loftnn.Stage(0, [0, 1])])
                if codec == "sparse"
                else loftnn.Plan(stages, 2)
            )
            options = ["--nproc=2", "--steps=200", "--plan=plan.json", "--out=out"]
            options += [f"--compression={codec}"] * (codec != "exact")
            with tempfile.TemporaryDirectory() as folder:
                plan.save(Path(folder) / "plan.json")
                (Path(folder) / "text.txt").write_text(language_reference(), encoding="utf-8")
                output = subprocess.check_output(
                    [sys.executable, "-m", "loftnn", *command, *options], text=True, cwd=folder
                )
            losses[codec] = float(re.findall(r"^Validation.*?loss ([\d.]+)", output, re.M)[-1])
            more = losses[codec] / losses["exact"] - 1
            print(f"{model}, {codec}: {losses[codec]:.3f}, {more:+.2%}", flush=True)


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
    {"loss": loss, "drift": drift}[sys.argv[1]](*sys.argv[2:])
