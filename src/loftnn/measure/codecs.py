"""Measuring the time that compression takes on a device."""

import functools
from collections.abc import Callable
from typing import get_args

import torch

from loftnn.comm.codecs import decode, encode
from loftnn.comm.low_rank import Matrix
from loftnn.comm.summand import Summand
from loftnn.measure.devices import work_clock
from loftnn.net import coding
from loftnn.plan import Compression
from loftnn.planning.costs import EXACT

_VALUES = 1 << 17


def measure_codecs(dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    """The seconds that each codec takes for a byte, as the mean of encoding and decoding."""
    values = _values(dtype).to(device)
    matrices = [Matrix(0, 256, _VALUES // 256)]

    def both(codec: str) -> None:
        if codec == "sparse":
            Summand(values.clone(), codec, None, matrices).encode()
        else:
            decode(encode([values], codec))

    lossy = {
        codec: _least_seconds(functools.partial(both, codec), device) / 2 / values.nbytes
        for codec in get_args(Compression)
    }
    return {EXACT: measure_exact_coding(dtype), **lossy}


def measure_exact_coding(dtype: torch.dtype = torch.float32) -> float:
    """The same for exact coding, which always runs on the host."""
    frame = _values(dtype).view(torch.uint8).numpy()

    def both() -> None:
        coding.decode(memoryview(coding.encode(frame, dtype.itemsize)), dtype.itemsize, len(frame))

    return _least_seconds(both, torch.device("cpu")) / 2 / len(frame)


def _values(dtype: torch.dtype) -> torch.Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randn(_VALUES, generator=generator, device="cpu", dtype=torch.float32).to(dtype)


def _least_seconds(work: Callable[[], object], device: torch.device) -> float:
    seconds = []
    for _ in range(3):
        start = work_clock(device)
        work()
        seconds.append(work_clock(device) - start)
    return min(seconds)
