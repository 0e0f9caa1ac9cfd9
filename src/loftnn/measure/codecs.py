"""Measuring the time that compression takes on a device."""

import torch

from loftnn.comm.codecs import decode, encode
from loftnn.measure.devices import work_clock

_VALUES = 1 << 18


def measure_codec(codec: str | None, dtype: torch.dtype, device: torch.device) -> float:
    """The seconds that a codec takes for each byte, as the mean of encoding and decoding."""
    if codec is None:
        return 0.0
    values, seconds = torch.linspace(-1, 1, _VALUES, device=device).to(dtype), []
    for _ in range(5):
        start = work_clock(device)
        decode(encode([values], codec))
        seconds.append(work_clock(device) - start)
    return sorted(seconds)[2] / 2 / values.nbytes
