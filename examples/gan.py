"""A GAN. Both networks are parts of one module, and each step freezes one of them.

torchrun --nproc_per_node=3 examples/gan.py
"""

import torch
from torch import nn
from torch.nn import functional

import loftnn


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
        self.critic = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, noise, real):
        fakes = self.generator(noise)
        return fakes, self.critic(real), self.critic(fakes)


def loss_fn(outputs, trains_critic):
    _, on_real, on_fakes = outputs
    if trains_critic.all():
        return (functional.softplus(-on_real) + functional.softplus(on_fakes)).mean()
    return functional.softplus(-on_fakes).mean()


def batch(trains_critic=True):
    real = CENTRE + 0.5 * torch.randn(128, 2)
    return (torch.randn(128, 8), real), torch.full((128,), trains_critic)


def adam(named):
    return torch.optim.Adam(named, lr=1e-3, betas=(0.5, 0.9))


torch.manual_seed(0)  # the same batches on every rank
CENTRE, model = torch.tensor([2.0, -1.0]), Gan()

with loftnn.Trainer(model, loss_fn, adam, sample=batch()) as trainer:
    for step in range(1000):
        trains_critic = step % 2 == 0
        model.critic.requires_grad_(trains_critic)
        model.generator.requires_grad_(not trains_critic)
        trainer.step(*batch(trains_critic))
    fakes = trainer.predict(batch()[0])[0].cpu()
    if loftnn.ProcessConfiguration.from_env().rank == 0:
        print(f"loss {functional.mse_loss(fakes.mean(0), CENTRE):.3f} between the two centres")
