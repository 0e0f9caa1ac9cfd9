"""Random streams for the model that leave the caller's generators where they were."""

import contextlib
import functools
import hashlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from loftnn import accelerator

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def seed_from(*parts: object) -> int:
    """A number of 56 bits that follows from `parts`, and is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")


def callers_seed() -> int:
    """A seed that follows from the state of torch's generator, without advancing it."""
    return seed_from(torch.get_rng_state().numpy().tobytes())


@contextlib.contextmanager
def protected(device: torch.device) -> Iterator[None]:
    """Puts the generators of torch, Python and NumPy back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    generators = accelerator.generators(device)
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def rewinder(generator: Any) -> Callable[[], object]:
    """A function that puts one of the `GENERATORS` back to where it is now."""
    if isinstance(generator, np.random.Generator):
        source = generator.bit_generator
        return functools.partial(setattr, source, "state", source.state)
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state())


def reseed(seed: int, device: torch.device) -> None:
    """Starts a stream. Call it only where the generators are `protected`."""
    for generator in accelerator.generators(device):
        generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
