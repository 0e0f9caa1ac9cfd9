"""Packing many tensors into one buffer of bytes, and unpacking them."""

import hashlib
import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loftnn.units import dtype_name

_ALIGNMENT = 64
_LENGTH = struct.Struct("<I")


def _aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


class Layout:
    """Where each of a list of values lies in a buffer of bytes.

    A value is a tensor, or anything that JSON can hold, which stays in `entries`. A tensor keeps
    the order of its dimensions in memory, so channels-last stays channels-last.
    """

    def __init__(self, entries: list[dict[str, Any]]) -> None:
        self.entries = entries
        self.size_bytes = 0
        self._spans: dict[int, tuple[int, int, torch.dtype]] = {}
        for index, entry in enumerate(entries):
            if "dtype" in entry:
                dtype = getattr(torch, entry["dtype"])
                end = self.size_bytes + math.prod(entry["shape"]) * dtype.itemsize
                self._spans[index] = (self.size_bytes, end, dtype)
                self.size_bytes = _aligned(end)

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Layout":
        return cls([_describe(value) for value in values])

    @property
    def item_bytes(self) -> int:
        """The size of a value in the largest tensor, or of either part of a complex one."""
        spans = self._spans.values()
        dtype = max(spans, key=lambda span: span[1] - span[0])[2] if spans else torch.uint8
        return dtype.itemsize // (2 if dtype.is_complex else 1)

    def views(self, data: Tensor) -> list[Any]:
        """The values, with the tensors as views of `data`."""
        values = [entry.get("value") for entry in self.entries]
        for index, (start, end, dtype) in self._spans.items():
            entry = self.entries[index]
            values[index] = view_in_order(
                data[start:end].view(dtype), entry["shape"], entry["order"]
            )
        return values

    def fill(self, data: Tensor, values: Sequence[Any], wait: bool = True) -> None:
        """Copies the tensors among `values` into `data`, and zeroes the padding between them.

        Unless it is to `wait`, copies from a GPU are only queued.
        """
        written = 0
        for start, end, _ in [*self._spans.values(), (self.size_bytes, 0, None)]:
            if start > written:
                data[written:start] = 0  # old heap contents stay off the wire
            written = end
        for view, value in zip(self.views(data), values, strict=True):
            if isinstance(value, Tensor):
                view.copy_(value.detach(), non_blocking=not wait)


def _describe(value: Any) -> dict[str, Any]:
    if not isinstance(value, Tensor):
        return {"value": value}
    dtype = dtype_name(value.dtype)
    return {"dtype": dtype, "shape": list(value.shape), "order": memory_order(value)}


def memory_order(tensor: Tensor) -> list[int]:
    """A tensor's dimensions, from the outermost in memory to the innermost."""
    strides, order = tensor.stride(), list(range(tensor.dim()))
    if not tensor.is_contiguous() and 0 not in strides:
        order.sort(key=lambda dim: -strides[dim])
    return order


def view_in_order(flat: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """Views a flat tensor in `shape`, with its dimensions in that `memory_order`."""
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], stride = stride, stride * max(shape[dim], 1)
    # `.data` gives each its own version counter: a write to one is no write to the rest.
    return flat.as_strided(shape, strides).data


def new_message(head: dict[str, Any], body_bytes: int, pinned: bool) -> tuple[Tensor, Tensor]:
    """Allocates a message that starts with `head` as JSON. Returns it and a view of its body."""
    text = json.dumps(head, separators=(",", ":")).encode()
    prefix = _LENGTH.pack(len(text)) + text
    start = _aligned(len(prefix))
    message = torch.empty(start + body_bytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    message.numpy().data[:start] = prefix.ljust(start)
    return message, message[start:]


def open_message(message: Tensor) -> tuple[dict[str, Any], Tensor]:
    """The head of a message that `new_message` made, and a view of its body."""
    data = message.numpy().data
    end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    return json.loads(bytes(data[_LENGTH.size : end])), message[_aligned(end) :]


def pack(values: Sequence[Any]) -> Tensor:
    """Copies tensors and JSON values into one message on the CPU, for `unpack`."""
    layout = Layout.of(values)
    message, body = new_message({"layout": layout.entries}, layout.size_bytes, False)
    layout.fill(body, values)
    return message


def unpack(message: Tensor) -> list[Any]:
    """The values that `pack` was given. The tensors are views of the message."""
    head, body = open_message(message)
    return Layout(head["layout"]).views(body)


def digest(tensor: Tensor) -> str:
    """A short hash of a tensor's bytes."""
    flat = tensor.detach().resolve_conj().cpu().contiguous().view(-1)
    if not flat.numel():
        return ""
    data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
    return hashlib.sha256(data).hexdigest()[:24]
