"""Calls that are not traced: each is one node of the graph, and runs as the model wrote it."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from loftnn.errors import CaptureError
from loftnn.graph.inputs import is_plain
from loftnn.graph.samples import unwrapped
from loftnn.graph.trial import CallRecord, OpaqueObject, TensorInfo, Trial
from loftnn.trees import Structure, flatten, tensors_in


class Untraceable(Exception):
    """No graph would do what `module` does. Without a `module`, the culprit is unknown."""

    def __init__(self, reason: str, module: nn.Module | None = None) -> None:
        super().__init__(reason)
        self.module = module


class SizesUnclear(Exception):
    """Some sizes, such as an eager call's outputs', cannot be expressed in the input sizes."""


@dataclass(eq=False)
class EagerCall:
    """A node's target that calls a module or a custom autograd function without tracing it.

    It raises if the result has other shapes or constants than the graph expects.
    """

    name: str
    record: CallRecord
    structure: Structure
    leaves: list[Any]  # the constants, and the types Tensor and SymInt where the graph fills in

    def __call__(
        self, tensors: Sequence[Tensor], sizes: Sequence[int], shapes: Sequence[list[int] | None]
    ) -> list[Tensor]:
        # The graph leaves out `contiguous()` where it had no effect on the example.
        seen = [entry for entry in self.record.inputs if isinstance(entry, TensorInfo)]
        laid_out = (
            tensor.contiguous() if was.contiguous and index not in self.record.written else tensor
            for index, (tensor, was) in enumerate(zip(tensors, seen, strict=True))
        )
        fillers: dict[Any, Any] = {Tensor: map(unwrapped, laid_out), torch.SymInt: iter(sizes)}
        args, kwargs = self.structure.build(
            next(fillers[leaf]) if isinstance(leaf, type) else leaf for leaf in self.leaves
        )
        callee = self.record.callee
        # A subclass's own __call__ is already in the graph.
        run = (
            functools.partial(nn.Module.__call__, callee, **kwargs)
            if isinstance(callee, nn.Module)
            else callee.apply
        )
        recompute = self.record.checkpointed and torch.is_grad_enabled()
        output = checkpoint(run, *args, use_reentrant=False) if recompute else run(*args)
        results = tensors_in(output)
        constants = [leaf for leaf in flatten(output)[0] if not isinstance(leaf, Tensor)]
        if (
            constants
            != [entry for entry in self.record.outputs if not isinstance(entry, TensorInfo)]
            or len(results) != len(shapes)
            or any(shape not in (None, list(r.shape)) for r, shape in zip(results, shapes))  # noqa: B905
        ):
            raise CaptureError(
                f"The shapes or constants that {self.name} returns depend on the data, so the "
                "model cannot be cut around it. Give its result a fixed shape, or use a plan "
                "with one stage."
            )
        return results


def outermost_eager(trial: Trial, whole: dict[nn.Module, str]) -> list[CallRecord]:
    """The trial's calls that become eager calls, in order, without those nested in another.

    They are those of the modules in `whole`, and of custom autograd functions.
    """
    found, covered = [], set()
    for record in trial.records:
        if record.caller in covered:
            covered.add(record)
        elif record.callee in whole or not isinstance(record.callee, nn.Module):
            covered.add(record)
            found.append(record)
    return found


def with_traced_inputs(record: CallRecord, leaves: Sequence[Any]) -> CallRecord:
    """The record, with the tensors that a trace passes where the trial passed None.

    transformers leaves out a mask that masks nothing, but builds it while it is traced.
    """
    if len(leaves) != len(record.inputs):
        return record
    inputs = [
        TensorInfo((0,) * leaf.dim(), leaf.dtype, leaf.device, False)
        if entry is None and isinstance(leaf, Tensor)
        else entry
        for entry, leaf in zip(record.inputs, leaves, strict=True)
    ]
    pairs = zip(record.inputs, inputs, strict=True)
    were_there = (old is not None for old, new in pairs if isinstance(new, TensorInfo))
    places = list(itertools.compress(itertools.count(), were_there))
    written, aliased = ([places[n] for n in found] for found in (record.written, record.aliased))
    return replace(record, inputs=inputs, written=written, aliased=aliased)


def describe_call(
    name: str, record: CallRecord, args: Any, kwargs: Any
) -> tuple[EagerCall, Any, Any]:
    """Builds an `EagerCall`. Also returns the tensors and the sizes that the graph passes it."""
    leaves, structure = flatten((args, kwargs))
    for entry in (*record.inputs, *record.outputs):
        if isinstance(entry, OpaqueObject):
            raise Untraceable(f"{name} must run eagerly, and exchanges a {entry.type_name} with it")
    kinds = [next((k for k in (Tensor, torch.SymInt) if isinstance(v, k)), v) for v in leaves]
    if not all(isinstance(kind, type) or is_plain(kind) for kind in kinds):
        raise Untraceable(f"{name} must run eagerly, and gets a number that depends on a tensor")
    sizes = [leaf for leaf in leaves if isinstance(leaf, torch.SymInt)]
    return EagerCall(name, record, structure, kinds), tensors_in(leaves), sizes


def output_shapes(
    records: Sequence[CallRecord], symbolic: Sequence[Tensor], seen: Sequence[Sequence[Any]]
) -> list[list[Any]]:
    """Infers the symbolic shapes of a call's outputs from its records in trials of several sizes.

    `seen` has, for each trial, the tensors that correspond to `symbolic`. An output size must be a
    constant times at most two of their sizes.
    """
    basis: dict[tuple[int, ...], Any] = {(1,) * len(records): 1}
    for index, tensor in enumerate(symbolic):
        for dim, size in enumerate(tensor.shape):
            values = tuple(trial[index].shape[dim] for trial in seen)
            if len(set(values)) > 1:
                basis.setdefault(values, size)
    candidates = sorted(
        itertools.combinations_with_replacement(basis.items(), 2),
        key=lambda pair: -pair[0][0][0] * pair[1][0][0],
    )

    def fit(values: tuple[int, ...]) -> Any:
        if len(set(values)) == 1:
            return values[0]
        for (first, a), (second, b) in candidates:
            factor = values[0] // (first[0] * second[0] or 1)
            if values == tuple(factor * x * y for x, y in zip(first, second, strict=True)):
                return factor * a * b
        raise SizesUnclear

    shapes = []
    if len({record.output_structure for record in records}) > 1:
        raise SizesUnclear
    for entries in zip(*(record.outputs for record in records), strict=True):
        if all(isinstance(entry, TensorInfo) for entry in entries):
            if len({len(entry.shape) for entry in entries}) > 1:
                raise SizesUnclear
            shapes.append([fit(sizes) for sizes in zip(*(e.shape for e in entries), strict=True)])
        elif len(set(entries)) > 1:
            raise SizesUnclear
    return shapes
