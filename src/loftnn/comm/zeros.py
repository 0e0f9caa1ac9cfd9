"""Leaving the zeros of a tensor out of a message, with a bitmap in their place."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loftnn.net.packing import memory_order, view_in_order

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Support(NamedTuple):
    """The places at which a tensor has any bit set. So a negative zero is among them."""

    shape: list[int]
    order: list[int]  # of the dimensions in memory
    bitmap: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> "Support":
        order = memory_order(tensor)
        flat = tensor.detach().permute(order).reshape(-1)
        is_set = _bits(flat).bool().cpu().numpy()
        return cls(list(tensor.shape), order, torch.from_numpy(np.packbits(is_set)))

    def take(self, tensor: Tensor) -> Tensor:
        """The values that a tensor of this shape has at those places."""
        flat = tensor.detach().permute(self.order).reshape(-1)
        return _bits(flat).index_select(0, self._places(flat.device)).view(flat.dtype)

    def spread(self, values: Tensor) -> Tensor:
        """The tensor with `values` at those places, and zeros elsewhere."""
        flat = values.new_zeros(math.prod(self.shape))
        _bits(flat).scatter_(0, self._places(flat.device), _bits(values))
        return view_in_order(flat, self.shape, self.order)

    def _places(self, device: torch.device) -> Tensor:
        bits: Any = np.unpackbits(self.bitmap.cpu().numpy(), count=math.prod(self.shape))
        return torch.from_numpy(np.flatnonzero(bits.view(bool))).to(device)


def _bits(flat: Tensor) -> Tensor:
    """A view as integers, since some kernels for floats change a NaN's bits."""
    return flat.view(_INTEGERS[flat.element_size()])
