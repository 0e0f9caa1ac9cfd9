"""Real architectures in small sizes, each with a batch and a loss."""

from dataclasses import dataclass
from typing import Any

import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional
from torchvision.models import swin_transformer, vision_transformer

from loftnn.recipes.gpt import GPT, GPTSize, next_character_loss


@dataclass
class Task:
    model: nn.Module
    inputs: Any
    targets: Any
    loss_fn: Any = functional.cross_entropy


def images(rows, side):
    return torch.randn(rows, 3, side, side, dtype=torch.float64), torch.randint(10, (rows,))


def tokens(rows, length=8):
    return torch.randint(50, (rows, length)), torch.randint(50, (rows, length))


def resnet18(rows):
    return Task(torchvision.models.resnet18(num_classes=10), *images(rows, 32))


class NarrowResNet(torchvision.models.ResNet):
    """The layers of resnet18, with 64 channels throughout."""

    def __init__(self):
        super().__init__(torchvision.models.resnet.BasicBlock, [2, 2, 2, 2])
        self.fc = nn.Linear(64, 10)

    def _make_layer(self, block, _channels, *arguments, **options):
        return super()._make_layer(block, 64, *arguments, **options)


def narrow_resnet(rows):
    return Task(NarrowResNet(), *images(rows, 32))


def swin_v2(rows):
    model = swin_transformer.SwinTransformer(
        patch_size=[4, 4],
        embed_dim=8,
        depths=[2, 2],
        num_heads=[2, 2],
        window_size=[4, 4],
        stochastic_depth_prob=0.0,
        num_classes=10,
        block=swin_transformer.SwinTransformerBlockV2,
        downsample_layer=swin_transformer.PatchMergingV2,
    )
    return Task(model, *images(rows, 32))


def vit(rows):
    model = vision_transformer.VisionTransformer(16, 8, 3, 2, 16, 32, num_classes=10)
    nn.init.normal_(model.heads.head.weight)  # it starts at zero, which would hide every gradient
    return Task(model, *images(rows, 16))


def gpt(rows):
    return Task(GPT(GPTSize(3, 16, 2, 16), 50), *tokens(rows), next_character_loss)


class Tied(nn.Module):
    """What a test of the engine needs of a language model. It is much quicker to capture."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(50, 16)
        self.blocks = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)])
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 50, bias=False)
        self.head.weight = nn.init.normal_(self.tokens.weight, std=0.2)

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.norm(x))


def tied(rows):
    return Task(Tied(), *tokens(rows), next_character_loss)


def logits_loss(outputs, targets):
    return next_character_loss(outputs.logits, targets)


def hugging_face(model, rows):
    ids, targets = tokens(rows)
    mask = (torch.arange(8) < torch.randint(4, 9, (rows, 1))).long()
    return Task(model, {"input_ids": ids, "attention_mask": mask}, targets, logits_loss)


def gpt2(rows):
    config = transformers.GPT2Config(
        vocab_size=50,
        n_positions=16,
        n_embd=16,
        n_layer=3,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    return hugging_face(transformers.GPT2LMHeadModel(config), rows)


def llama(rows):
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    return hugging_face(transformers.LlamaForCausalLM(config), rows)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(before, after):
            convolution = nn.Conv2d(before, after, 3, padding=1)
            return nn.Sequential(convolution, nn.GroupNorm(2, after), nn.ReLU(inplace=True))

        self.down = nn.ModuleList([block(3, 4), block(4, 8)])
        self.pool = nn.MaxPool2d(2)
        self.middle = block(8, 8)
        self.up = nn.ModuleList([block(16, 4), block(8, 4)])
        self.head = nn.Conv2d(4, 5, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = self.pool(skips[-1])
        x = self.middle(x)
        for block in self.up:
            skip = skips.pop()
            x = block(torch.cat([functional.interpolate(x, size=skip.shape[2:]), skip], 1))
        return self.head(x)


def unet(rows):
    return Task(UNet(), images(rows, 16)[0], torch.randint(5, (rows, 16, 16)))


def mlp(rows, dropout=0.0):
    model = nn.Sequential(
        nn.Linear(6, 8),
        nn.Tanh(),
        nn.Linear(8, 8),
        nn.Dropout(dropout),
        nn.Linear(8, 8),
        nn.ReLU(inplace=True),
        nn.Linear(8, 10),
    )
    return Task(model, torch.randn(rows, 6, dtype=torch.float64), torch.randint(10, (rows,)))


REAL_MODELS = [resnet18, swin_v2, vit, gpt, gpt2, llama, unet]


def build(maker, rows=8, seed=0, **options):
    """The same task, in float64, wherever it is built."""
    torch.manual_seed(seed)
    task = maker(rows, **options)
    task.model.double()
    return task
