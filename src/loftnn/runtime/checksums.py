"""Short descriptions of a batch, by which ranks can tell that they were given the same one."""

import math
import zlib
from typing import Any

import torch
from torch import Tensor

from loftnn.graph.inputs import Batch
from loftnn.graph.samples import is_handle, unwrapped
from loftnn.net.packing import digest
from loftnn.trees import flatten, tensors_in

_SAMPLED_VALUES = 4096


def shapes(batch: Batch) -> str:
    return " and ".join(str(list(tensor.shape)) for tensor in batch.tensors)


def checksums(batch: Batch) -> list[Any]:
    lists = [flatten(unwrapped(tensor))[0] for tensor in batch.tensors if is_handle(tensor)]
    texts = [[zlib.crc32(ascii(x).encode()) for x in found if type(x) is str] for found in lists]
    return [*(_checksum(x.detach()) for x in (*batch.tensors, *tensors_in(lists))), *texts]


def _checksum(tensor: Tensor) -> Any:
    if not tensor.is_floating_point() or not tensor.numel():
        return digest(tensor)
    # Other processors preprocess to other last bits, so floats are compared with a tolerance.
    flat = tensor.reshape(-1)
    sample = flat[:: math.ceil(len(flat) / _SAMPLED_VALUES) | 1].double().nan_to_num(0, 0, 0).cpu()
    weights = (
        torch.arange(len(sample), dtype=torch.float64, device=sample.device)
        .mul(0.618)
        .frac()
        .add(0.5)
    )
    return [(sample.clamp(min=0) @ weights).item(), (sample.clamp(max=0) @ weights).item()]
