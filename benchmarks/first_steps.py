"""What a pretrained model waits for on the emulated edge cluster, beyond its steps.

venv/bin/python benchmarks/first_steps.py [lora] [t5]
"""

import sys
import tempfile
import time

import hub_models
import systems
import torch
import torch.distributed as dist
import transformers
from hub_models import tokens
from slow_links import emulate, say

import loftnn


def timed(function, *arguments):
    dist.barrier()
    start = time.perf_counter()
    function(*arguments)
    dist.barrier()
    return time.perf_counter() - start


def stall(function, *arguments):
    """How much longer a call takes the first time than the second."""
    return timed(function, *arguments) - timed(function, *arguments)


def lora():
    work, built = hub_models.workload("lora"), []
    plain = systems.one_device(hub_models.workload("lora"), 0)
    before = min(timed(plain) for _ in range(4))  # the first ones grow the heap
    start = timed(lambda: built.append(systems.with_loftnn(work)) or built[0]())
    step, trainer = (before + min(timed(plain) for _ in range(3))) / 2, built[0].trainer
    say(f"The start takes {start:.1f} s, {start / step:.1f} times {step:.1f} s")
    trainer.step(*work.batch)
    say(f"A new length adds {stall(trainer.step, *tokens(12, 40)):.1f} s")
    say(f"The first evaluate adds {stall(trainer.evaluate, *work.batch):.1f} s")


def t5_model():
    return transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").train()


def t5():
    work = systems.Workload(t5_model(), {}, tokens(12, 48, 16), hub_models.logits_loss)
    trainer = systems.with_loftnn(work).trainer
    for _ in range(2):
        trainer.step(*work.batch)
    stalls = {
        "a new source length": stall(trainer.step, *tokens(12, 40, 16)),
        "a new target length": stall(trainer.step, *tokens(12, 40, 12)),
        "evaluation": stall(trainer.evaluate, *tokens(12, 36, 16)),
        "evaluation at other lengths": stall(trainer.evaluate, *tokens(12, 32, 10)),
        "one row": stall(trainer.step, *tokens(1, 40, 12)),
        "a length of 1": stall(trainer.step, *tokens(12, 40, 1)),
    }
    each = ", ".join(f"{name} {seconds:.1f}" for name, seconds in stalls.items())
    say(f"T5 in {len(trainer.plan.stages)} stages stalls for {sum(stalls.values()):.1f} s: {each}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if loftnn.is_available():
        dist.init_process_group("gloo")
        sys.exit({"lora": lora, "t5": t5}[sys.argv[1]]())
    for case in sys.argv[1:] or ("lora", "t5"):
        hub_models.workload("lora") if case == "lora" else t5_model()  # downloads it
        with tempfile.TemporaryDirectory() as cache:
            for state in ("An empty", "A warm")[: 1 + (case == "lora")]:
                print(f"\n{state} cache", flush=True)
                emulate("edge", __file__, case, LOFTNN_CACHE_DIR=cache)
