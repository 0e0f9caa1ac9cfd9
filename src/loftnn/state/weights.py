"""Giving a model that was built on `meta` its values, one stage at a time."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from loftnn.errors import InputError
from loftnn.files import PathLike
from loftnn.graph import randomness
from loftnn.graph.state import ModelState
from loftnn.net.packing import digest

WeightsLike = PathLike | Callable[[nn.Module], Any]


class Weights:
    """A model's first values, from safetensors files or from an initialiser.

    Making one checks the source, and reads no values.
    """

    def __init__(self, source: WeightsLike, state: ModelState) -> None:
        self._state = state
        self._initialiser = source if callable(source) else None
        self._stored: dict[str, tuple[Path, str]] = {}
        if callable(source) and not any(state[name].is_meta for name in state.first_name):
            raise InputError(
                "weights= initialises the tensors on the meta device, and this model has none. "
                "Build it under torch.device('meta'), or call model.apply yourself."
            )
        if not callable(source):
            if not isinstance(source, (str, os.PathLike)):
                raise InputError(
                    "weights must be the path of a safetensors file, or a function that "
                    f"initialises a module, not a {type(source).__name__}."
                )
            self._index(Path(source))
            # Hugging Face models save no tables that they can compute, and compute them here.
            self._initialiser = getattr(state.model, "_init_weights", None)

    def supplies(self, name: str) -> bool:
        """Whether the tensor gets its value from here, and does not keep the one it has."""
        return name in self._stored or self._state[name].is_meta

    def materialise(self, names: Collection[str], seed: int, device: torch.device) -> None:
        """Gives those tensors their values, which do not depend on what else is asked for."""
        state = self._state
        if fresh := [name for name in names if name not in self._stored and state[name].is_meta]:
            self._initialise(fresh, seed, device)
        for name in names:
            if name in self._stored:
                state.replace(name, self._read(name, None, device))

    def rows_of(self, name: str, rows: range, seed: int, device: torch.device) -> Tensor:
        """The values of some rows of a tensor, which itself stays on meta."""
        if name in self._stored:
            if not rows:
                return torch.empty_like(self._state[name][:0], device=device)
            return self._read(name, rows, device)
        self.materialise([name], seed, device)
        whole = self._state[name].data
        self._state.replace(name, whole.to("meta"))
        return whole[rows.start : rows.stop].to(device, copy=True)

    def _initialise(self, fresh: list[str], seed: int, device: torch.device) -> None:
        state = self._state
        # What has its values already is out of the initialiser's reach meanwhile.
        aside = {name: state[name].data for name in state.names if not state[name].is_meta}
        for name, value in aside.items():
            state.replace(name, value.to("meta"))
        for name in fresh:
            state.replace(name, _blank(state[name]))
        homes = {state.modules[name.rpartition(".")[0]] for name in fresh}
        streams = _OwnStreams({state[name].data_ptr(): name for name in fresh}, device)

        def visit(module: nn.Module) -> None:
            if self._initialiser and (module in homes or not self._stored):
                streams.start(randomness.seed_from(seed, state.module_names[module]))
                with streams:
                    self._initialiser(module)

        try:
            with torch.no_grad(), randomness.protected(device):
                state.model.apply(visit)
        finally:
            for name, value in aside.items():
                state.replace(name, value)
        for name in fresh:
            tensor = state[name]
            if tensor.isnan().any() or (
                tensor.numel()
                and not tensor.is_floating_point()
                and digest(tensor) == digest(_blank(tensor))
            ):
                remedy = "Make the initialiser set every parameter and buffer."
                if self._stored:
                    remedy = (
                        "It is not saved with a model, so give it a real tensor after building."
                    )
                raise InputError(f"weights gives {name!r} no value. {remedy}")

    def _read(self, name: str, rows: range | None, device: torch.device) -> Tensor:
        """Reads those rows of a stored tensor, or all of it."""
        path, key = self._stored[name]
        # Opened for each tensor, since the pages of an open file count as resident.
        with safe_open(path, "pt") as file:
            value = file.get_slice(key)[rows.start : rows.stop] if rows else file.get_tensor(key)
            stored: Tensor = value.to(device, self._state[name].dtype, copy=True)
            return stored

    def _index(self, source: Path) -> None:
        state, shapes = self._state, {}
        for path in sorted(source.glob("*.safetensors")) if source.is_dir() else [source]:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        shapes[key] = file.get_slice(key).get_shape()
                        if key in state.first_name:
                            self._stored[state.first_name[key]] = (path, key)
            except (OSError, SafetensorError) as error:
                raise InputError(
                    f"Cannot read {path} as safetensors: {error}. Every rank needs the whole file."
                ) from None
        saved = [name for name in state.model.state_dict() if name in state.first_name]
        if missing := [name for name in saved if state.first_name[name] not in self._stored]:
            raise InputError(
                f"{source} lacks {len(missing)} of the model's tensors, such as {missing[0]!r}. It "
                f"has {list(shapes)[:3]}. Use the weights of this model, under its own names."
            )
        if unused := [key for key in shapes if key not in state.first_name]:
            warnings.warn(
                f"The model has no place for {len(unused)} tensors of {source}, such as "
                f"{unused[0]!r}. Check that these are this model's weights.",
                stacklevel=2,
            )
        for name, (_, key) in self._stored.items():
            if shapes[key] != list(state[name].shape):
                raise InputError(
                    f"{key!r} is {shapes[key]} in {source}, and {list(state[name].shape)} in the "
                    "model. Use the weights of this model."
                )


def _blank(like: Tensor) -> Tensor:
    """A tensor filled with values that no initialiser leaves."""
    if like.is_floating_point():
        return torch.full_like(like, torch.nan, device="cpu")
    blank = torch.empty(like.shape, dtype=like.dtype)
    blank.view(-1).view(torch.uint8).fill_(0xA5)
    return blank


class _OwnStreams(TorchFunctionMode):
    """Gives each real tensor a random stream of its own. `names` has them by address.

    Filling a tensor on meta draws nothing, so filling a real one must not move the stream that
    the others draw from.
    """

    def __init__(self, names: Mapping[int, str], device: torch.device) -> None:
        super().__init__()
        self._names, self._device = names, device

    def start(self, seed: int) -> None:
        self._seed = seed
        self._counts: dict[str, int] = {}
        randomness.reseed(seed, self._device)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        real = first is not None and first.layout == torch.strided and not first.is_meta
        if not (name := real and self._names.get(first.untyped_storage().data_ptr())):  # type: ignore[union-attr]
            return func(*args, **kwargs)
        count = self._counts[name] = self._counts.get(name, 0) + 1
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(randomness.seed_from(self._seed, name, count))
            return func(*args, **kwargs)
