"""A replica on each rank, each with data of its own.

torchrun --nproc_per_node=3 examples/data_parallel.py
"""

import torch
from torch import nn

import loftnn

process = loftnn.ProcessConfiguration.from_env()
torch.manual_seed(process.rank)  # other batches on each rank; the weights are rank 0's
model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 4))
net = loftnn.DataParallel(model, process, device="cpu")
optimizer = torch.optim.AdamW(net.parameters(), lr=3e-3)

for _ in range(100):
    inputs = torch.randn(64, 32)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(net(inputs), inputs[:, :4].argmax(1))
    loss.backward()
    optimizer.step()

if process.rank == 0:
    print(f"loss {loss:.3f}")
