"""Lossy encodings of activations and gradients for slow links.

int8 gives each block of values its own scale, after Dettmers et al. (8-bit Optimizers via
Block-wise Quantization, ICLR 2022).
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from loftnn.net.packing import memory_order, view_in_order
from loftnn.units import dtype_name

_BLOCK = 128
_FEWEST_VALUES = 512
# Activations this large stand for a mask, which would wipe out its block or become -inf.
MASK_MAGNITUDE = 1e4


def size_ratio(codec: str, dtype: torch.dtype) -> float:
    """Bytes on the wire, for each byte of a large tensor."""
    return min(1.0, _CODECS[codec][1] / dtype.itemsize)


def encode(values: Sequence[Any], codec: str | None, below: float = math.inf) -> list[Any]:
    """A message for `decode`. Only large floating-point tensors lose anything.

    One that holds a magnitude of `below` travels as it is. Inf and NaN always arrive.
    """
    forms, parts = list[Any](), list[Any]()
    for value in values:
        encoded = None
        if (
            codec
            and isinstance(value, Tensor)
            and value.is_floating_point()
            and value.numel() >= _FEWEST_VALUES
            and size_ratio(codec, value.dtype) < 1
        ):
            order = memory_order(value)
            flat = value.detach().permute(order).reshape(-1)
            encoded = _CODECS[codec][0](flat, below)
        if encoded:
            forms.append([dtype_name(value.dtype), list(value.shape), order])
        else:
            forms.append(None)
        parts += encoded or [value]
    return [forms, *parts]


def decode(message: Sequence[Any]) -> list[Any]:
    """Every kind of device gets the same bits, since each value takes one multiplication."""
    parts, values = iter(message[1:]), []
    for form in message[0]:
        value = next(parts)
        if form:
            (dtype, shape, order), scales = form, next(parts)
            flat = value if scales is None else value.float().mul_(scales).view(-1)
            value = view_in_order(flat[: math.prod(shape)].to(getattr(torch, dtype)), shape, order)
        values.append(value)
    return values


def _to_bf16(flat: Tensor, below: float) -> list[Any] | None:
    fits = below == math.inf or flat.abs().max() < below
    return [flat.bfloat16(), None] if fits else None


def _to_int8(flat: Tensor, below: float) -> list[Any] | None:
    if spare := -len(flat) % _BLOCK:
        flat = functional.pad(flat, (0, spare))
    blocks = flat.view(-1, _BLOCK).float()
    largest = blocks.abs().amax(1, keepdim=True)
    if not largest.max() < below:
        return None
    scales = largest.div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
    return [(blocks / scales).round_().to(torch.int8), scales]


# Each codec's encoder, which gives values and their scales, and its bytes for each value.
_CODECS = {"bf16": (_to_bf16, 2), "int8": (_to_int8, 1 + 4 / _BLOCK)}
