"""Keeping a step's effects apart until it commits."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from loftnn.graph.state import GRADIENT_HOOKS, ModelState


class BufferWatch:
    """Remembers the values of buffers, to tell which have changed and to put them back."""

    def __init__(self, state: ModelState, names: Sequence[str]) -> None:
        self._state = state
        self.before = {name: state[name].detach().clone() for name in names}

    def changed(self) -> dict[str, Tensor]:
        now = {name: self._state[name] for name in self.before}
        alike = [name for name, tensor in now.items() if tensor.shape == self.before[name].shape]
        found = [(now[name] == self.before[name]).all() for name in alike]
        same = set(itertools.compress(alike, torch.stack(found).tolist())) if found else set()
        return {name: tensor for name, tensor in now.items() if name not in same}

    def restore(self) -> None:
        self.write({name: self.before[name] for name in self.changed()})

    def write(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self._state.write(name, value)


class Transaction:
    """Lets a batch be undone. An error inside `with` restores the gradients and the buffers.

    For a batch with `backward` it sets the earlier gradients of the `owned` tensors aside, so
    that `.grad` holds this batch's alone until `commit`. One that `continues` a step takes them
    for its own.

    The script's hooks on those parameters, and on the `borrowed` ones, see no piece's gradient.
    `commit` runs them on the whole batch's.
    """

    def __init__(
        self,
        state: ModelState,
        owned: Sequence[str],
        backward: bool,
        continues: bool,
        borrowed: Collection[str] = (),
    ) -> None:
        self._continues, parameters = continues, state.local_parameters(owned)
        # In the order in which backward reaches them.
        self.trainable = {n: p for n, p in reversed(parameters.items()) if p.requires_grad}
        self.buffers = BufferWatch(state, [name for name in owned if name not in parameters])
        self._versions = {parameter: parameter._version for parameter in parameters.values()}
        self._earlier: dict[Tensor, Tensor | None] = {}
        for parameter in parameters.values() if backward else ():
            self.include(parameter)
        used = [*parameters.values(), *map(state.__getitem__, borrowed)] if backward else []
        tables = (getattr(parameter, kind) for parameter in used for kind in GRADIENT_HOOKS)
        self._hooks = [(table, dict(table)) for table in tables if table]
        self.has_hooks = bool(self._hooks)

    def __enter__(self) -> None:
        for table, _ in self._hooks:
            table.clear()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for table, hooks in self._hooks:
            table.update(hooks)
        if kind is not None:
            self.buffers.restore()
            for parameter, earlier in self._earlier.items():
                parameter.grad = earlier

    def include(self, parameter: Tensor) -> None:
        if self._continues:
            self._earlier[parameter] = None
        elif parameter not in self._earlier:
            self._earlier[parameter], parameter.grad = parameter.grad, None

    def written(self) -> list[Tensor]:
        """The parameters that have been written to since the transaction began."""
        return [p for p, version in self._versions.items() if p._version != version]

    @torch.no_grad()
    def commit(self, factor: float, run_hooks: bool) -> None:
        """Scales this batch's gradients by `factor`, and adds them to the earlier ones."""
        for parameter, earlier in self._earlier.items():
            new = parameter.grad
            if new is not None and factor != 1.0:
                new.mul_(factor)
            is_hooked = run_hooks and self.has_hooks and new is not None
            hooks: Any = parameter._backward_hooks or {}
            for hook in [*hooks.values()] * is_hooked:
                if (changed := hook(new)) is not None:
                    new = parameter.grad = changed
            if new is None:
                parameter.grad = earlier
            elif earlier is not None:
                parameter.grad = new.add_(earlier) if earlier.is_sparse else earlier.add_(new)
            for hook in [*(parameter._post_accumulate_grad_hooks or {}).values()] * is_hooked:
                hook(parameter)
