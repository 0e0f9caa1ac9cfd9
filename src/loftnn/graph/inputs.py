"""A batch of model inputs or targets, and taking rows out of it."""

import inspect
from collections import UserDict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.errors import InputError
from loftnn.graph import samples
from loftnn.graph.samples import handle_for, has_rows, is_handle, rows_of, unwrapped
from loftnn.trees import Structure, children_of, flatten, map_tensors, tensors_in

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def is_plain(value: Any) -> bool:
    """Whether a value is a constant that can neither change nor hide a tensor."""
    return isinstance(value, _PLAIN)


@dataclass(frozen=True)
class Batch:
    """Nested inputs or targets, flattened. Each `batched` leaf has one row for each sample.

    A list with one item for each sample is one such leaf; see `graph/samples.py`.
    """

    leaves: tuple[Any, ...]
    structure: Structure
    batched: tuple[bool, ...]
    rows: int

    @classmethod
    def of_inputs(
        cls,
        inputs: Any,
        like: "Batch | None" = None,
        targets: Any = None,
        is_list: Callable[[Any], bool] = bool,
    ) -> "Batch":
        """Flattens a model's inputs. The first tensor, or list of samples, gives the rows.

        What has no rows in `like` gets none here, even if its length happens to match. `targets`
        help to tell lists of samples from others, and only those that pass `is_list` are split.
        """
        if like is not None and (batch := like._of_same_form(inputs)):
            return batch
        is_many = type(inputs) is tuple or isinstance(inputs, (dict, UserDict))
        arguments = list((children_of(inputs) or {}).values()) if is_many else [inputs]
        first = leading = samples.leading_list(arguments, targets)
        if leading is None or not is_list(leading):
            first, leading = next((x for x in tensors_in(inputs) if x.dim()), None), None
        if first is None:
            raise InputError(
                f"The inputs are a {type(inputs).__name__} without a tensor that has rows. Pass a "
                "tensor, a tuple of arguments or a dict of keywords, with samples on dimension 0."
            )
        if not (rows := len(first)):
            raise InputError("The batch is empty. Pass at least one sample.")
        found = (samples.lists_in(value, rows, leading is not None) for value in arguments)
        return cls._of(inputs, rows, [x for lists in found for x in lists if is_list(x)])

    @classmethod
    def of_targets(cls, targets: Any, inputs: "Batch") -> "Batch":
        """Flattens the targets for those inputs."""
        surely = is_handle(inputs.leaves[inputs.batched.index(True)])
        return cls._of(targets, inputs.rows, list(samples.lists_in(targets, inputs.rows, surely)))

    @classmethod
    def _of(cls, nest: Any, rows: int, lists: Sequence[Any]) -> "Batch":
        chosen = set(map(id, lists))
        leaves, structure = flatten(nest, lambda value: id(value) in chosen)
        leaves = [handle_for(leaf) if id(leaf) in chosen else leaf for leaf in leaves]
        return cls(tuple(leaves), structure, tuple(has_rows(x, rows) for x in leaves), rows)

    def _of_same_form(self, nest: Any) -> "Batch | None":
        if (leaves := self.structure.leaves_of(nest)) is None:
            return None
        for place, (ours, theirs) in enumerate(zip(self.leaves, leaves, strict=True)):
            if is_handle(ours) and samples.is_sequence(theirs):
                leaves[place] = handle_for(theirs)
            elif children_of(theirs) is not None:
                return None
        first = leaves[self.batched.index(True)]
        if not (isinstance(first, Tensor) and first.dim() and (rows := len(first))):
            return None
        pairs = zip(leaves, self.batched, strict=True)
        batched = tuple(before and has_rows(leaf, rows) for leaf, before in pairs)
        if any(is_handle(leaf) and not has_rows(leaf, rows) for leaf in leaves):
            return None
        return Batch(tuple(leaves), self.structure, batched, rows)

    @property
    def has_lists(self) -> bool:
        return any(map(is_handle, self.leaves))

    @property
    def lacks_rows(self) -> bool:
        """Whether these are targets that no piece could get its part of."""
        return not any(self.batched) and any(leaf is not None for leaf in self.leaves)

    def why_no_rows(self) -> str:
        found = [list(tensor.shape) for tensor in self.tensors[:4]] or type(self.nest()).__name__
        return (
            f"The inputs have {self.rows} rows, but no target tensor has: the targets are {found}. "
            "For the batch to be split, put the samples on dimension 0 of both, and reshape "
            "or transpose inside the model and loss_fn."
        )

    def as_one_row(self) -> "Batch":
        """The same values as a batch of one row, which no resizing changes."""
        leaves, structure = flatten(self.nest())
        return Batch(tuple(leaves), structure, (False,) * len(leaves), 1)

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
            (leaf.dim(), leaf.dtype, is_handle(leaf))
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
        self, rows: Sequence[int], device: torch.device, only: Container[int] | None = None
    ) -> "Batch":
        """A copy of those rows on `device`, which the model is free to write to.

        With `only`, the tensors at all other indices become `meta` tensors of the right shape.
        """
        tensors = []
        for place, (tensor, batched) in enumerate(
            zip(self.tensors, self.batched_tensors, strict=True)
        ):
            if only is None or place in only:
                tensors.append(copied(rows_of(tensor, rows) if batched else tensor, device))
                if tensor.is_leaf and tensor.requires_grad:  # the model may differentiate by it
                    tensors[-1].requires_grad_()
            else:
                shape = (len(rows), *tensor.shape[1:]) if batched else tensor.shape
                tensors.append(torch.empty(shape, device="meta"))
        return replace(self.with_tensors(tensors), rows=len(rows))

    def resized(
        self, rows: int, device: torch.device, only: Container[int] | None = None
    ) -> "Batch":
        """A copy with that many rows, repeating its own if need be. `only` is as for `piece`."""
        return self.piece([row % self.rows for row in range(rows)], device, only)

    def with_tensors(self, tensors: list[Tensor]) -> "Batch":
        others = iter(tensors)
        leaves = (next(others) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves)
        return replace(self, leaves=tuple(leaves))

    def nest(self) -> Any:
        """The values in the structure that the caller gave them."""
        return self.structure.build(map(unwrapped, self.leaves))

    def call_model(self, model: Callable[..., Any]) -> Any:
        """Calls `model` on the batch: a tuple as its arguments, and a dict as its keywords."""
        nest = self.nest()
        if isinstance(nest, (dict, UserDict)):
            return model(**nest)
        return model(*nest) if type(nest) is tuple else model(nest)

    def names(self, model: nn.Module) -> list[str | None]:
        """For each of `tensors`, the name of the model's argument that it is or lies in."""
        nest = self.structure.build(self.leaves)
        if isinstance(nest, (dict, UserDict)):
            arguments: Any = nest.items()
        else:
            known = inspect.signature(model.forward).parameters.values()
            names = [p.name for p in known if p.kind <= p.POSITIONAL_OR_KEYWORD]
            values = nest if type(nest) is tuple else [nest]
            arguments = zip([*names, *[None] * len(values)], values, strict=False)
        return [name for name, value in arguments for _ in tensors_in(value)]


def copied(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on `device`. That of a handle has copies of the items."""
    if is_handle(tensor):
        return handle_for(map_tensors(lambda item: copied(item, device), unwrapped(tensor)))
    return tensor.detach().to(device, copy=True)
