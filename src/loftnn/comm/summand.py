"""A rank's part of a sum, and the form in which it travels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from loftnn.comm import codecs, low_rank


@dataclass(frozen=True)
class Summand:
    """Flat `values`. Of the `matrices` in them, factors travel first, and the codec gets the rest.

    What encoding loses is added to `residual`, so that a later sum can make up for it (error
    feedback; Seide et al., 1-Bit Stochastic Gradient Descent, 2014).
    """

    values: Tensor
    codec: str | None = None
    residual: Tensor | None = None
    matrices: Sequence[low_rank.Matrix] = ()

    @property
    def _has_factors(self) -> bool:
        return bool(self.matrices) and codecs.is_large_float(self.values)

    def split(self, count: int) -> list["Summand"]:
        parts, first = [], 0
        for values in self.values.tensor_split(count):
            end = first + len(values)
            residual = None if self.residual is None else self.residual[first:end]
            matrices = list(low_rank.within(self.matrices, first, end))
            parts.append(Summand(values, self.codec, residual, matrices))
            first = end
        return parts

    def encode(self) -> list[Any]:
        """Gives the message, and leaves in `values` what the other ranks will decode from it."""
        if not self.codec:
            return codecs.encode([self.values], None)
        factors, rest = [], self.values
        if self._has_factors:
            factors = low_rank.factorise(self.values, self.matrices)
            rest = self.values - (product := low_rank.multiply(factors, self.matrices, self.values))
        (sent,) = codecs.decode(message := codecs.encode([rest], self.codec))
        sent = sent + product if factors else sent
        if self.residual is not None:  # an overflow must not spoil later steps
            self.residual.add_((self.values - sent).nan_to_num_(0, 0, 0))
        self.values.copy_(sent)
        return [*factors, *message]

    def decode(self, message: Sequence[Any]) -> Tensor:
        """The values that another rank's summand of this form has sent."""
        rest: Tensor = codecs.decode(message[2:] if self._has_factors else message)[0]
        if not self._has_factors:
            return rest
        return rest + low_rank.multiply(message[:2], self.matrices, self.values)
