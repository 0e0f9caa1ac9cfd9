"""The workloads, and one training step of each under LoftNN and under its peers."""

import itertools
import logging
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torchvision
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import loftnn
from loftnn.recipes.gpt import GPT, SIZES, next_character_loss
from loftnn.trees import map_tensors

ROWS = 48
# Page faults are erratic in a virtual machine, so every system keeps the memory that it frees.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


class Embeddings(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.tokens, self.positions = model.tokens, model.positions

    def forward(self, characters):
        return self.tokens(characters) + self.positions(torch.arange(characters.shape[1]))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@dataclass
class Workload:
    """`units` are the model as a row of modules, by the name of each one's first layer."""

    model: nn.Module
    units: dict
    batch: tuple
    loss_fn: object

    def stages(self, cuts):
        units = list(self.units.values())
        return [nn.Sequential(*units[a:b]) for a, b in itertools.pairwise((0, *cuts, len(units)))]


def workload(name):
    torch.manual_seed(0)
    if name == "gpt":
        model = GPT(SIZES["small"], 96, tied=False)
        units = {"tokens": Embeddings(model)}
        for n, block in enumerate(model.blocks):
            units[f"blocks.{n}"] = Residual(block.attention_norm, block.attention)
            units[f"blocks.{n}.mlp_norm"] = Residual(block.mlp_norm, block.mlp)
        units["norm"] = nn.Sequential(model.norm, model.head)
        return Workload(model, units, tuple(torch.randint(96, (2, ROWS, 64))), next_character_loss)
    model = torchvision.models.resnet18(num_classes=10)
    units = {"conv1": nn.Sequential(model.conv1, model.bn1, model.relu, model.maxpool)}
    for name in (f"layer{n}.{k}" for n in range(1, 5) for k in range(2)):
        units[name] = model.get_submodule(name)
    units["avgpool"] = nn.Sequential(model.avgpool, nn.Flatten(), model.fc)
    batch = (torch.randn(ROWS, 3, 96, 96), torch.randint(10, (ROWS,)))
    return Workload(model, units, batch, nn.functional.cross_entropy)


def adamw(parameters):
    return torch.optim.AdamW(parameters, fused=True)


def call(model, inputs):
    return model(**inputs) if isinstance(inputs, dict) else model(inputs)


def plain_step(model, batch, loss_fn):
    optimizer = adamw(p for p in model.parameters() if p.requires_grad)

    def step():
        optimizer.zero_grad()
        loss_fn(call(model, batch[0]), batch[1]).backward()
        optimizer.step()

    return step


def one_device(work, rank):
    return plain_step(work.model, work.batch, work.loss_fn) if dist.get_rank() == rank else list


def ddp(work, fp16):
    model = nn.parallel.DistributedDataParallel(
        work.model, gradient_as_bucket_view=True, init_sync=False
    )
    if fp16:
        model.register_comm_hook(None, fp16_compress_hook)
    own = map_tensors(lambda x: x.chunk(dist.get_world_size())[dist.get_rank()], work.batch)
    return plain_step(model, own, work.loss_fn)


def torch_pipelining(work, cuts, microbatches, schedule):
    rank, count = dist.get_rank(), dist.get_world_size()
    part = work.stages(cuts)[rank]
    stage = pipelining.PipelineStage(part, rank, count, torch.device("cpu"))
    run = getattr(pipelining, f"Schedule{schedule}")(stage, microbatches, loss_fn=work.loss_fn)
    optimizer = adamw(part.parameters())

    def step():
        optimizer.zero_grad()
        run.step(*work.batch[: rank == 0], target=work.batch[1] if rank == count - 1 else None)
        optimizer.step()

    return step


def deepspeed_pipeline(work, cuts, microbatches):
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    deepspeed.init_distributed(dist_backend="gloo")
    module = deepspeed.PipelineModule(
        work.stages(cuts), len(cuts) + 1, loss_fn=work.loss_fn, partition_method="uniform"
    )
    config = {
        "train_batch_size": ROWS,
        "train_micro_batch_size_per_gpu": ROWS // microbatches,
        "gradient_clipping": 0.0,
        "steps_per_print": 10**9,
    }
    engine, *_ = deepspeed.initialize(
        model=module, optimizer=adamw(module.parameters()), config=config
    )
    pieces = list(zip(*(part.chunk(microbatches) for part in work.batch), strict=True))
    return lambda: engine.train_batch(iter(pieces))


def with_loftnn(work, plan=None, compression=None):
    trainer = loftnn.Trainer(
        work.model,
        work.loss_fn,
        adamw,
        sample=work.batch,
        plan=plan,
        compression=compression,
        device="cpu",
    )

    def step():
        trainer.step(*work.batch)

    step.trainer = trainer
    return step
