"""A Hugging Face GPT-2, cut by module name, with its first stage on two ranks.

torchrun --nproc_per_node=3 examples/hand_written_plan.py
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import loftnn

torch.manual_seed(0)
config = GPT2Config(vocab_size=32, n_embd=64, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0)
config.use_cache = False
plan = loftnn.Plan(
    stages=[
        loftnn.Stage(start=0, ranks=[0, 1], shares=[3, 1]),
        loftnn.Stage(start="transformer.h.3", ranks=[2]),
    ],
    num_microbatches=2,
)


def batch():
    counting = (torch.randint(32, (16, 1)) + torch.arange(17)) % 32
    return {"input_ids": counting[:, :-1]}, counting[:, 1:]


def loss_fn(outputs, targets):
    return torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), targets.flatten())


with loftnn.Trainer(
    GPT2LMHeadModel(config),
    loss_fn,
    lambda named: torch.optim.AdamW(named, lr=3e-3),
    sample=batch(),
    plan=plan,
) as trainer:
    for _ in range(60):
        loss = trainer.step(*batch())
    if loftnn.ProcessConfiguration.from_env().rank == 0:
        print(f"loss {loss:.3f}")
