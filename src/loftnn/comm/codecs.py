"""Lossy encodings of activations, gradients and updates for slow links.

int8 and int4 give each block of values its own scale, after Dettmers et al. (8-bit Optimizers via
Block-wise Quantization, ICLR 2022), and keep outliers apart (Dettmers et al., LLM.int8(), 2022).
sparse sends the largest values of each chunk, after SparseLoCo (Sarfi et al., 2025).
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from loftnn.net.packing import memory_order, view_in_order
from loftnn.units import dtype_name

# Activations this large may stand for a mask, which must not be rounded.
MASK_MAGNITUDE = 1e4

_FEWEST_VALUES = 512
_BLOCK, _LEVELS = 64, {"int8": 127, "int4": 7}
# An outlier is that many times the mean magnitude in its block, without the few largest.
_FAR, _FEW = 8, 4
_MOST_MASKED = 1 / 16  # of a tensor's values. With more, it travels as it is.
_CHUNK, _KEPT = 4096, 1 / 32
_INT4_BYTES = 0.5 + 2 / _BLOCK
# The bytes for each value, and the part of those that exact coding usually leaves.
_SIZES = {
    "bf16": (2, 0.69),
    "int8": (1 + 2 / _BLOCK, 0.95),
    "int4": (_INT4_BYTES, 0.87),
    "sparse": (_KEPT * (2 + _INT4_BYTES), 0.85),
}
_CODED_PART = {torch.bfloat16: 0.69, torch.float16: 0.86, torch.float32: 0.85, torch.float64: 0.88}


class _Encoded(NamedTuple):
    """The tensors that stand for one."""

    rounded: Tensor
    scales: Tensor | None
    outliers: Tensor
    outlier_places: Tensor
    places: Tensor | None = None  # of the values that sparse has kept, in each chunk


def size_ratio(codec: str | None, dtype: torch.dtype, coded: bool = False) -> float:
    """Bytes on the wire for each byte of a large tensor, with exact coding on top or without."""
    size, part = _SIZES[codec] if codec else (math.inf, 1.0)
    if size >= dtype.itemsize:
        size, part = dtype.itemsize, _CODED_PART.get(dtype, 1.0)
    return size / dtype.itemsize * (part if coded else 1.0)


def is_large_float(value: Any) -> bool:
    """Whether it is a tensor that is worth shrinking."""
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and value.itemsize > 1 and value.numel() >= _FEWEST_VALUES


def encode(values: Sequence[Any], codec: str | None, below: float = math.inf) -> list[Any]:
    """A message for `decode`. Only large floating-point tensors lose anything.

    Inf, NaN and magnitudes from `below` on are never rounded.
    """
    forms, parts = list[Any](), list[Any]()
    for value in values:
        encoded = None
        if codec and is_large_float(value) and size_ratio(codec, value.dtype) < 1:
            order = memory_order(value)
            flat = value.detach().permute(order).reshape(-1)
            # Rounding up must not overflow.
            limit = min(below, torch.finfo(flat.dtype).max / 2, torch.finfo(torch.float32).max / 2)
            encoded = _sparse(flat, limit) if codec == "sparse" else _rounded(flat, codec, limit)
        forms.append(encoded and [codec, dtype_name(value.dtype), list(value.shape), order])
        parts += encoded or [value]
    return [forms, *parts]


def decode(message: Sequence[Any]) -> list[Any]:
    """Every kind of device gets the same bits, since it takes only multiplications."""
    parts, values = iter(message[1:]), []
    for form in message[0]:
        if form:
            codec, dtype, shape, order = form
            encoded = _Encoded(*(next(parts) for _ in _Encoded._fields))
            flat = _restored(encoded, codec, getattr(torch, dtype), math.prod(shape))
        values.append(view_in_order(flat, shape, order) if form else next(parts))
    return values


def _rows(flat: Tensor, width: int) -> Tensor:
    spare = -len(flat) % width
    return (functional.pad(flat, (0, spare)) if spare else flat).view(-1, width)


def _rounded(flat: Tensor, codec: str, limit: float) -> _Encoded | None:
    values = _rows(flat, _BLOCK)
    blocks = values.float()
    sizes = blocks.abs()
    largest = sizes.amax(1)
    is_even = largest < limit
    if codec in _LEVELS:
        is_even &= largest * (_BLOCK / _FAR) <= sizes.sum(1) - (_FEW - 1) * largest
    uneven = is_even.logical_not_().nonzero()[:, 0]
    sizes = sizes[uneven]
    apart = (sizes < limit).logical_not_()
    if apart.sum() > _MOST_MASKED * len(flat):
        return None
    if codec in _LEVELS:
        sizes.masked_fill_(apart, 0)
        usual = sizes.scatter(1, sizes.topk(_FEW, sorted=False).indices, 0).sum(1, keepdim=True)
        apart |= sizes > usual * (_FAR / (_BLOCK - _FEW))
        largest[uneven] = sizes.masked_fill_(apart, 0).amax(1)
    rows, columns = apart.nonzero(as_tuple=True)
    places = uneven[rows] * _BLOCK + columns
    outliers = values.view(-1)[places], places.int() if len(flat) < 2**31 else places
    if codec not in _LEVELS:
        return _Encoded(flat.bfloat16(), None, *outliers)
    scales, levels = largest.clamp_(min=1e-35).bfloat16()[:, None], _LEVELS[codec]
    scaled = blocks * (levels / scales.float())
    scaled.view(-1)[places] = 0
    whole = scaled.round_().clamp_(-levels, levels).to(torch.int8)
    if codec == "int4":
        low, high = whole.chunk(2, 1)
        whole = high << 4 | low & 15
    return _Encoded(whole, scales, *outliers)


def _sparse(flat: Tensor, limit: float) -> _Encoded | None:
    chunks = _rows(flat, min(_CHUNK, len(flat)))
    count = math.ceil(_KEPT * chunks.shape[1])
    places = chunks.abs().topk(count, sorted=False).indices.sort().values  # NaN counts as largest
    encoded = _rounded(chunks.gather(1, places).view(-1), "int4", limit)
    return encoded and encoded._replace(places=places.short())


def _restored(encoded: _Encoded, codec: str, dtype: torch.dtype, count: int) -> Tensor:
    values, scales, outliers, outlier_places, places = encoded
    if scales is not None:
        if codec != "int8":
            values = torch.cat([values << 4 >> 4, values >> 4], 1)
        values = values.float().mul_(scales.float() * (1 / _LEVELS.get(codec, _LEVELS["int4"])))
    flat = values.view(-1).to(dtype, copy=scales is None)
    flat[outlier_places] = outliers
    if places is not None:
        kept = flat[: places.numel()].view_as(places)
        flat = flat.new_zeros(len(places), min(_CHUNK, count)).scatter_(1, places.long(), kept)
    return flat.view(-1)[:count]
