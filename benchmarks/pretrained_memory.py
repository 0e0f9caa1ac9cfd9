"""All weights of flan-t5-base on 3 local ranks, each limited to half of what one process needs.

venv/bin/python benchmarks/pretrained_memory.py
"""

import os
import subprocess
import sys

import hub_models
import systems
import torch
import torch.distributed as dist
import transformers
from hub_models import logits_loss, tokens

import loftnn
from loftnn.launch.local import run_ranks
from loftnn.process_memory import peak_bytes

BATCHES = [tokens(8, *lengths) for lengths in ((96, 24), (64, 24), (80, 9), (96, 24))]


def load():
    name = "google/flan-t5-base"
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dropout_rate=0.0).train()


def alone():
    model = load()
    optimizer, losses = systems.adamw(model.parameters()), []
    for inputs, targets in BATCHES:
        optimizer.zero_grad()
        (loss := logits_loss(model(**inputs), targets)).backward()
        optimizer.step()
        losses.append(round(loss.item(), 3))
    peak = peak_bytes(torch.device("cpu"))
    print(f"One process: peak {peak >> 20} MiB, losses {losses}", file=sys.stderr)
    print(peak)


def together(limit):
    work = systems.Workload(load(), {}, BATCHES[0], hub_models.logits_loss)
    trainer = systems.with_loftnn(work, loftnn.PlanOptions(memory_limit=limit)).trainer
    losses = [round(trainer.step(*batch), 3) for batch in BATCHES]
    peaks = [None] * dist.get_world_size()
    dist.all_gather_object(peaks, peak_bytes(torch.device("cpu")) >> 20)
    if dist.get_rank() == 0:
        print(trainer.plan.explanation)
        print(f"Under a limit of {limit >> 20} MiB: peaks {peaks} MiB, losses {losses}")


if __name__ == "__main__":
    if loftnn.is_available():
        together(int(sys.argv[1]))
    elif sys.argv[1:]:
        alone()
    else:
        os.environ["OMP_NUM_THREADS"] = "1"
        peak = int(subprocess.check_output([sys.executable, __file__, "alone"]))
        sys.exit(run_ranks([sys.executable, __file__, str(peak // 2)], 3))
