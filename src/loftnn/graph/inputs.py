"""A batch of model inputs or targets, and taking rows out of it."""

import inspect
from collections import UserDict
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.errors import InputError
from loftnn.trees import Structure, flatten, tensors_in

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def is_plain(value: Any) -> bool:
    """Whether a value is a constant that can neither change nor hide a tensor."""
    return isinstance(value, _PLAIN)


@dataclass(frozen=True)
class Batch:
    """Nested inputs or targets, flattened. Each `batched` leaf has one row for each sample."""

    leaves: tuple[Any, ...]
    structure: Structure
    batched: tuple[bool, ...]
    rows: int

    @classmethod
    def of_inputs(cls, inputs: Any, like: "Batch | None" = None) -> "Batch":
        """Flattens a model's inputs. The first tensor gives the number of rows.

        A tensor that has no rows in `like` gets none here, even if its length happens to match.
        """
        leaves, structure = flatten(inputs)
        sized = [tensor for tensor in tensors_in(leaves) if tensor.dim()]
        if not sized:
            raise InputError(
                f"The inputs are a {type(inputs).__name__} without a tensor that has rows. Pass a "
                "tensor, a tuple of arguments or a dict of keywords, with samples on dimension 0."
            )
        rows = len(sized[0])
        if not rows:
            raise InputError("The batch is empty. Pass at least one sample.")
        batched = [_has_rows(leaf, rows) for leaf in leaves]
        if like is not None and like.structure == structure:
            batched = [now and before for now, before in zip(batched, like.batched, strict=True)]
        return cls(tuple(leaves), structure, tuple(batched), rows)

    @classmethod
    def of_targets(cls, targets: Any, rows: int) -> "Batch":
        """Flattens the targets for inputs of that many rows. Some tensor must have as many."""
        leaves, structure = flatten(targets)
        batched = tuple(_has_rows(leaf, rows) for leaf in leaves)
        if targets is not None and not any(batched):
            found = [list(tensor.shape) for tensor in tensors_in(leaves)]
            raise InputError(
                f"The inputs have {rows} rows, but no target tensor has: the targets are "
                f"{found[:4] or type(targets).__name__}. Put the samples on dimension 0 of a "
                "tensor, and reshape inside loss_fn."
            )
        return cls(tuple(leaves), structure, batched, rows)

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def batched_tensors(self) -> list[bool]:
        """For each of `tensors`, whether it has a row for each sample."""
        pairs = zip(self.leaves, self.batched, strict=True)
        return [batched for leaf, batched in pairs if isinstance(leaf, Tensor)]

    def form(self) -> tuple[Any, ...]:
        """A key for everything about the batch but the sizes and the contents of its tensors."""
        leaves = tuple(
            (leaf.dim(), leaf.dtype)
            if isinstance(leaf, Tensor)
            else (type(leaf), leaf if is_plain(leaf) else id(leaf))
            for leaf in self.leaves
        )
        return self.structure, self.batched, leaves

    def row_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The tensors' shapes, with -1 for the rows."""
        return tuple(
            (-1, *tensor.shape[1:]) if batched else tuple(tensor.shape)
            for tensor, batched in zip(self.tensors, self.batched_tensors, strict=True)
        )

    def piece(
        self, rows: range, device: torch.device, only: Container[int] | None = None
    ) -> "Batch":
        """A copy of those rows on `device`, which the model is free to write to.

        With `only`, the tensors at all other indices become `meta` tensors of the right shape.
        """
        return self._select(lambda leaf: leaf[rows.start : rows.stop], len(rows), device, only)

    def resized(
        self, rows: int, device: torch.device, only: Container[int] | None = None
    ) -> "Batch":
        """A copy with that many rows, repeating its own if need be. `only` is as for `piece`."""
        return self._select(lambda leaf: leaf[torch.arange(rows) % self.rows], rows, device, only)

    def with_tensors(self, tensors: list[Tensor]) -> "Batch":
        others = iter(tensors)
        leaves = (next(others) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves)
        return replace(self, leaves=tuple(leaves))

    def nest(self) -> Any:
        """The values in the structure that the caller gave them."""
        return self.structure.build(self.leaves)

    def call_model(self, model: Callable[..., Any]) -> Any:
        """Calls `model` on the batch: a tuple as its arguments, and a dict as its keywords."""
        nest = self.nest()
        if isinstance(nest, (dict, UserDict)):
            return model(**nest)
        return model(*nest) if type(nest) is tuple else model(nest)

    def names(self, model: nn.Module) -> list[str | None]:
        """For each of `tensors`, the name of the model's argument that it is or lies in."""
        nest = self.nest()
        if isinstance(nest, (dict, UserDict)):
            arguments: Any = nest.items()
        else:
            known = inspect.signature(model.forward).parameters.values()
            names = [p.name for p in known if p.kind <= p.POSITIONAL_OR_KEYWORD]
            values = nest if type(nest) is tuple else [nest]
            arguments = zip([*names, *[None] * len(values)], values, strict=False)
        return [name for name, value in arguments for _ in tensors_in(value)]

    def _select(
        self,
        pick: Callable[[Tensor], Tensor],
        rows: int,
        device: torch.device,
        only: Container[int] | None,
    ) -> "Batch":
        tensors = []
        for place, (tensor, batched) in enumerate(
            zip(self.tensors, self.batched_tensors, strict=True)
        ):
            if only is None or place in only:
                tensors.append((pick(tensor) if batched else tensor).detach().to(device, copy=True))
            else:
                shape = (rows, *tensor.shape[1:]) if batched else tensor.shape
                tensors.append(torch.empty(shape, device="meta"))
        return replace(self.with_tensors(tensors), rows=rows)


def _has_rows(leaf: Any, rows: int) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 0 and len(leaf) == rows
