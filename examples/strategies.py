"""One loop for every engine.

torchrun --nproc_per_node=2 examples/strategies.py --strategy ddp
loftnn slurm --strategy ddp,deepspeed,horovod --nodes 2 --submit -- python examples/strategies.py
"""

import argparse

import torch
from torch import nn
from torch.utils.data import TensorDataset

from loftnn.strategies import get_strategy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--strategy", default="ddp", help="none, ddp, deepspeed, horovod or loft")
strategy = get_strategy(parser.parse_args().strategy)
strategy.init()

torch.manual_seed(0)
inputs = torch.randn(2501, 32)
labels = inputs[:, :4].argmax(1)
training = strategy.create_dataloader(TensorDataset(inputs[:2000], labels[:2000]), batch_size=32)
held_out = strategy.create_dataloader(
    TensorDataset(inputs[2000:], labels[2000:]), batch_size=100, each_once=True
)

model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.8)
model, optimizer, scheduler = strategy.distributed(model, optimizer, scheduler)
device = strategy.device()

for _ in range(4):
    for X, Y in training:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(X.to(device)), Y.to(device))
        loss.backward()
        optimizer.step()
    scheduler.step()
    with torch.no_grad():
        right = torch.cat([model(X.to(device)).argmax(1).cpu() == Y for X, Y in held_out])
    if parts := strategy.gather(right):
        right = torch.cat(parts).float()
        workers = f"{strategy.global_world_size()} workers of {strategy.name}"
        print(f"loss {loss:.3f}, accuracy {right.mean():.1%} of {len(right)}, on {workers}")

strategy.clean_up()
