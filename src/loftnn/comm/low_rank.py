"""The strongest few directions of the matrices in a flat tensor, as thin factors of 8 bits.

Training is unstable if those arrive late, so a sparse sum sends them at once. The method is one
power iteration, after PowerSGD (Vogels et al., NeurIPS 2019).
"""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

USUAL_BYTES_PER_VALUE = 0.09

_MOST_RANK, _MOST_VALUES = 16, 1 / 8  # the factors have up to that part of a matrix's values
_LEVELS = 127
_one_qr = threading.Lock()  # the first call on a GPU loads a library, and two at once raise


class Matrix(NamedTuple):
    """Where one lies in the flat tensor, row by row."""

    start: int
    rows: int
    columns: int

    @property
    def rank(self) -> int:
        affordable = _MOST_VALUES * self.rows * self.columns / (self.rows + self.columns or 1)
        return min(_MOST_RANK, int(affordable))

    def of(self, flat: Tensor) -> Tensor:
        return flat[self.start :][: self.rows * self.columns].view(self.rows, self.columns)


def is_narrow(shape: Sequence[int]) -> bool:
    """Whether full factors would be too large for it, as for a bias or a LoRA adapter.

    With fewer directions, Adam learns more slowly. So a sparse sum sends all its values, as int4.
    """
    return _as_matrix(0, shape).rank < _MOST_RANK


def matrices_of(shapes: Iterable[Sequence[int]]) -> Iterator[Matrix]:
    """Yields those that are worth factors, of tensors that lie one after the other."""
    start = 0
    for shape in shapes:
        if (matrix := _as_matrix(start, shape)).rank:
            yield matrix
        start += math.prod(shape)


def _as_matrix(start: int, shape: Sequence[int]) -> Matrix:
    sizes = [size for size in shape if size != 1]
    return Matrix(start, math.prod(sizes[:1]), math.prod(sizes[1:]))


def within(matrices: Iterable[Matrix], first: int, end: int) -> Iterator[Matrix]:
    """Yields the whole rows that lie in that slice of the flat tensor, counted from its start."""
    for start, rows, columns in matrices:
        low, high = max(0, -((start - first) // columns)), min(rows, (end - start) // columns)
        if high > low and (part := Matrix(start + low * columns - first, high - low, columns)).rank:
            yield part


def factorise(flat: Tensor, matrices: Sequence[Matrix]) -> list[Tensor]:
    """The whole numbers of all factors, and a scale for each of their rows."""
    wholes, scales = [], []
    generator = torch.Generator("cpu").manual_seed(0)
    with torch.autocast(flat.device.type, enabled=False):
        for matrix in matrices:
            values = matrix.of(flat).float()
            right = torch.randn(
                matrix.columns, matrix.rank, generator=generator, device="cpu", dtype=values.dtype
            ).to(flat.device)
            for _ in range(2):
                sketch = values @ right
                with _one_qr:
                    left = torch.linalg.qr(sketch).Q
                left *= sketch.any(1, keepdim=True)  # an embedding's unused rows must stay zero
                right = values.T @ left
            both = torch.cat([left, right]).nan_to_num_(0, 0, 0)  # an overflow stays in the rest
            scales.append((both.abs().amax(1) / _LEVELS).clamp_(min=1e-35).bfloat16())
            whole = (both / scales[-1][:, None]).round_().clamp_(-_LEVELS, _LEVELS)
            wholes.append(whole.to(torch.int8).flatten())
    return [torch.cat(wholes), torch.cat(scales)]


def multiply(factors: Sequence[Tensor], matrices: Sequence[Matrix], like: Tensor) -> Tensor:
    """The flat tensor that `factors` stand for.

    Every kind of device gets the same bits, since float32 adds such whole numbers exactly.
    """
    flat, lengths = torch.zeros_like(like), [m.rows + m.columns for m in matrices]
    wholes = factors[0].float().split([n * m.rank for n, m in zip(lengths, matrices, strict=True)])
    scales = factors[1].float().split(lengths)
    most = min(torch.finfo(x.dtype).max for x in (flat, scales[0])) / 4  # so that nothing overflows
    with torch.autocast(flat.device.type, enabled=False):
        for matrix, whole, scale in zip(matrices, wholes, scales, strict=True):
            rows, both = matrix.rows, whole.view(-1, matrix.rank)
            product = (both[:rows] @ both[rows:].T).mul_(scale[:rows, None]).mul_(scale[rows:])
            matrix.of(flat).copy_(product.clamp_(-most, most))
    return flat
