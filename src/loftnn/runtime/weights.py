"""Giving a model that was built on `meta` its values, one stage at a time."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from loftnn.errors import InputError
from loftnn.files import PathLike
from loftnn.graph import randomness
from loftnn.graph.state import ModelState

WeightsLike = PathLike | Callable[[nn.Module], Any]


class Weights:
    """From safetensors files or from an initialiser. Making one checks it, and reads no values."""

    def __init__(self, source: WeightsLike, state: ModelState) -> None:
        self._state = state
        self._initialiser = source if callable(source) else None
        self._stored: dict[str, tuple[Path, str]] = {}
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
        """False for a tensor that keeps the value with which the model was built."""
        return name in self._stored or self._state[name].is_meta

    def materialise(self, names: Collection[str], seed: int, device: torch.device) -> None:
        """The values do not depend on which other names are materialised."""
        state = self._state
        fresh = [name for name in names if name not in self._stored and state[name].is_meta]
        for name in fresh:
            blank = torch.zeros_like(state[name], device="cpu")
            state.replace(name, blank.fill_(torch.nan) if blank.is_floating_point() else blank)
        if self._initialiser and (fresh or not self._stored):
            homes = {state.modules[name.rpartition(".")[0]] for name in fresh}
            with torch.no_grad(), randomness.protected(device):
                state.model.apply(
                    lambda module: (
                        self._initialise(module, seed, device)
                        if module in homes or not self._stored
                        else None
                    )
                )
        for name in fresh:
            if state[name].isnan().any() or not self._initialiser:
                raise InputError(
                    f"weights gives {name!r} no value. "
                    + (
                        "It is not saved with a model, so give it a real tensor after building."
                        if self._stored
                        else "Make the initialiser set every parameter and buffer."
                    )
                )
        for name in names:
            if name in self._stored:
                state.replace(name, self._read(name, device))

    def _initialise(self, module: nn.Module, seed: int, device: torch.device) -> None:
        assert self._initialiser is not None
        randomness.reseed(randomness.seed_from(seed, self._state.module_names[module]), device)
        self._initialiser(module)

    def _read(self, name: str, device: torch.device) -> Tensor:
        path, key = self._stored[name]
        # Opened for each tensor, since the pages of an open file count as resident.
        with safe_open(path, "pt") as file:
            return torch.empty_like(self._state[name], device=device).copy_(file.get_tensor(key))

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
        for name, (_, key) in self._stored.items():
            if shapes[key] != list(state[name].shape):
                raise InputError(
                    f"{key!r} is {shapes[key]} in {source}, and {list(state[name].shape)} in the "
                    "model. Use the weights of this model."
                )
