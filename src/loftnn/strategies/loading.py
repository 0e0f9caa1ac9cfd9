"""Giving each worker its part of a data set."""

import math
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler

from loftnn.errors import InputError
from loftnn.planning.pieces import spans, split


def create_dataloader(
    dataset: Dataset[Any],
    batch_size: int,
    shuffle: bool | None,
    each_once: bool,
    seed: int,
    place: tuple[int, int],
    options: dict[str, Any],
) -> DataLoader[Any]:
    """Implements a strategy's `create_dataloader` for the worker at `place`: (rank, world size)."""
    rank, size = place
    sampler, options = options.get("sampler"), {k: v for k, v in options.items() if v is not None}
    own_order: list[str] = [name for name in ("sampler", "batch_sampler") if name in options]
    own_order += ["IterableDataset"] * isinstance(dataset, IterableDataset)
    if own_order:
        if shuffle or each_once or seed:
            raise InputError(
                f"Your {own_order[0]} decides the order. Drop shuffle, each_once and seed."
            )
        if (
            isinstance(sampler, DistributedSampler)
            and (sampler.rank, sampler.num_replicas) == place
        ):
            options["sampler"] = _AutoEpochSampler(sampler)
        elif size > 1:
            raise InputError(
                f"LoftNN cannot tell whether your {own_order[0]} gives each worker its own part. "
                f"Use a DistributedSampler for rank {rank} of {size}, or build the DataLoader "
                "yourself."
            )
        return DataLoader(dataset, batch_size, **options)
    if not isinstance(dataset, Sized) or not len(dataset):
        raise InputError("The data set is empty, or has no length. Give it samples and __len__.")
    if each_once:
        if shuffle or options.get("drop_last"):
            raise InputError("each_once keeps every sample, in order. Drop shuffle and drop_last.")
        return DataLoader(
            dataset, batch_sampler=_each_once(len(dataset), batch_size, rank, size), **options
        )
    dropping = options.get("drop_last", False)
    parts: Any = DistributedSampler(dataset, size, rank, shuffle is not False, seed, dropping)
    return DataLoader(dataset, batch_size, sampler=_AutoEpochSampler(parts), **options)


def _each_once(count: int, batch_size: int, rank: int, size: int) -> list[list[int]]:
    """A worker's batches of indices, such that over all workers each sample comes once.

    All get as many batches, since an engine may need them all in each forward pass. To that end, a
    batch may have one sample more than was asked for.
    """
    if count < size:
        raise InputError(f"There are {count} samples for {size} workers. Give each at least one.")
    batches = min(math.ceil(count / size / batch_size), count // size)
    own = range(rank, count, size)
    return [list(own[part.start : part.stop]) for part in spans(split(len(own), [1] * batches))]


class _AutoEpochSampler(Sampler[int]):
    """Starts the next epoch of a `DistributedSampler` whenever it is read."""

    def __init__(self, inner: "DistributedSampler[Any]") -> None:
        self._inner = inner

    def set_epoch(self, epoch: int) -> None:
        """Sets the number of the epoch that comes next, for resuming."""
        self._inner.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[int]:
        order = list(self._inner)
        self.set_epoch(self._inner.epoch + 1)
        yield from order
