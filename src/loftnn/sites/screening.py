"""Telling an update of a site that diverges from the usual ones."""

import math
import statistics
from collections import deque
from collections.abc import Iterable

import torch
from torch import Tensor

_FAR, _REMEMBERED = 10.0, 15


class Screen:
    """Keeps the sizes of one site's last updates, each with its number of samples.

    An update is far outside those if it is ten times what they lead one to expect, and also more
    than a tenth as large as the weights that it changes.
    """

    def __init__(self) -> None:
        self._usual = deque[tuple[float, int]](maxlen=_REMEMBERED)
        self._most_samples = math.inf

    def objection(
        self,
        tensors: Iterable[tuple[Tensor, Tensor, Tensor | None]],
        samples: int,
        own_samples: int,
    ) -> str | None:
        """Why the update must be left out, if it must.

        It gets each weight as the other site has it, as this one does, and as both last did.
        """
        theirs, own, weights = 0.0, 0.0, 0.0
        for other, value, base in tensors:
            base = value if base is None else base
            if change := _squares(other.double() - base):
                theirs, weights = theirs + change, weights + _squares(base)
            own += _squares(value.double() - base)
        size = math.sqrt(theirs)
        if not math.isfinite(size):
            return "is not finite"
        samples = int(min(samples, self._most_samples))
        known = [*self._usual, *[(math.sqrt(own), own_samples)] * (0 < own < math.inf)]
        expected = [found * max(1, samples / max(count, 1)) for found, count in known]
        usual = statistics.median_high(expected) if expected else max(math.sqrt(weights), 1.0)
        if size > _FAR * usual and size > math.sqrt(weights) / _FAR:
            self._most_samples = samples  # so that a site cannot get in by waiting
            return f"is {size / usual:.3g} times the usual size"
        self._most_samples = math.inf
        if size:
            self._usual.append((size, samples))
        return None


def _squares(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64).square())
