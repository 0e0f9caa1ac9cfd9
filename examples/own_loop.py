"""Your own loop and optimizer, under a hybrid plan that LoftNN computes.

torchrun --nproc_per_node=3 examples/own_loop.py
"""

import torch
from torch import nn

import loftnn

torch.manual_seed(0)  # the same batches on every rank
model = nn.Sequential(
    nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4)
)
process = loftnn.ProcessConfiguration.from_env()
config = loftnn.HybridPipelineConfiguration(
    planner="ecs",
    num_microbatches=4,
    microbatch_sample=torch.randn(32, 32),
    loss_fn=nn.CrossEntropyLoss(),
)
net = loftnn.HybridPipelineParallel(model, process, config, device="cpu")
net.prepare_schedule(*net.compute_plan())
optimizer = torch.optim.AdamW(net.parameters(), lr=3e-3)

for _ in range(60):
    inputs = torch.randn(128, 32)
    optimizer.zero_grad()
    outputs, loss = net(inputs, inputs[:, :4].argmax(1))  # forward and backward
    net.clip_grad_norm_(1.0)
    optimizer.step()

if process.rank == 0:
    print(f"loss {loss:.3f}")
