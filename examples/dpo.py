"""Direct preference optimisation (Rafailov et al., 2023) of a small Hugging Face model.

The batch has all chosen answers, and then all rejected ones. So the loss pairs rows that lie in
different microbatches, and LoftNN computes it once, on the outputs of the whole batch. The module
returns one number for each row, which keeps those outputs small.

torchrun --nproc_per_node=3 examples/dpo.py
"""

import copy

import torch
import transformers
from torch import nn
from torch.nn import functional

import loftnn


def log_probability(model, ids):
    logits = model(ids, use_cache=False).logits[:, :-1]
    return logits.log_softmax(-1).gather(2, ids[:, 1:, None]).sum((1, 2))


class Preference(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.reference, self.policy = copy.deepcopy(policy).requires_grad_(False), policy

    def forward(self, ids):
        before = log_probability(self.reference, ids)
        return log_probability(self.policy, ids) - before


def loss_fn(gains, _targets):
    chosen, rejected = gains.chunk(2)
    return -functional.logsigmoid(0.1 * (chosen - rejected)).mean()


def batch():
    """Answers of even tokens are preferred to those of odd ones."""
    chosen, rejected = 2 * torch.randint(32, (2, 8, 16))
    return torch.cat([chosen, rejected + 1]), None


def adamw(named):
    return torch.optim.AdamW(named, lr=3e-3)


torch.manual_seed(0)  # the same batches on every rank
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
model = Preference(transformers.LlamaForCausalLM(config))
plan = loftnn.PlanOptions(parallelism="pipeline", num_microbatches=4)

with loftnn.Trainer(model, loss_fn, adamw, sample=batch(), plan=plan) as trainer:
    for _ in range(40):
        loss = trainer.step(*batch())
    if loftnn.ProcessConfiguration.from_env().rank == 0:
        print(trainer.plan.explanation)
        print(f"loss {loss:.3f}")
