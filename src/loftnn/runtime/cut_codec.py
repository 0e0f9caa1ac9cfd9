"""The form in which activations and their gradients cross a cut.

A ReLU erases the gradient wherever it gave zero. So on a slow link neither those zeros travel, nor
the gradients at their places.
"""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from loftnn.comm.codecs import MASK_MAGNITUDE, decode, encode, is_large_float
from loftnn.comm.zeros import Support
from loftnn.plan import Plan, codec_between

Supports = list[Support | None]  # one for each value; None where it travels whole


class CutCodec:
    """Encodes one rank's messages. `coded` has the links from and to it that use exact coding."""

    def __init__(self, plan: Plan, rank: int, coded: Collection[tuple[int, int]]) -> None:
        self._plan, self._rank, self._coded = plan, rank, coded
        self.coded_peers = {receiver for sender, receiver in coded if sender == rank}

    def encode_values(
        self, peer: int, values: Sequence[Any], rectified: Sequence[bool], lossy: bool
    ) -> tuple[list[Any], Supports]:
        """The message, and what `decode_gradients` needs. `rectified` tells which follow a ReLU."""
        links = (self._rank, peer), (peer, self._rank)
        is_slow = any(link in self._coded or codec_between(self._plan, *link) for link in links)
        supports = [
            Support.of(value) if is_slow and has_zeros and is_large_float(value) else None
            for value, has_zeros in zip(values, rectified, strict=True)
        ]
        codec = codec_between(self._plan, self._rank, peer) if lossy else None
        forms = [support and support[:2] for support in supports]
        bitmaps = [support.bitmap for support in supports if support]
        return [forms, *bitmaps, *encode(_taken(values, supports), codec, MASK_MAGNITUDE)], supports

    def decode_values(self, message: Sequence[Any]) -> tuple[list[Any], Supports]:
        """The values, and what `encode_gradients` needs."""
        parts = iter(message)
        supports = [
            Support(form[0], form[1], next(parts).cpu().clone()) if form else None
            for form in next(parts)
        ]
        return _spread(decode(list(parts)), supports), supports

    def encode_gradients(
        self, peer: int, gradients: Sequence[Tensor | None], supports: Supports
    ) -> list[Any]:
        return encode(_taken(gradients, supports), codec_between(self._plan, self._rank, peer))

    def decode_gradients(self, message: Sequence[Any], supports: Supports) -> list[Any]:
        return _spread(decode(message), supports)


def _taken(values: Sequence[Any], supports: Supports) -> list[Any]:
    pairs = zip(values, supports, strict=True)
    return [support.take(x) if support and x is not None else x for x, support in pairs]


def _spread(values: Sequence[Any], supports: Supports) -> list[Any]:
    pairs = zip(values, supports, strict=True)
    return [support.spread(x) if support and x is not None else x for x, support in pairs]
