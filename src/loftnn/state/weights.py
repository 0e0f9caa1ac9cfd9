"""Giving a model its first values, one stage at a time: from files, or from an initialiser.

One rank reads the files, and its values count. The others take a tensor from their own files or
their cache if it is the same there, and else have it sent.
"""

import contextlib
import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from loftnn.comm.call import Call
from loftnn.errors import InputError
from loftnn.files import PathLike
from loftnn.graph import quantized
from loftnn.graph.state import ModelState
from loftnn.progress_bar import progress
from loftnn.runtime.ownership import Rows
from loftnn.serialization import from_json, to_json
from loftnn.state import pretrained, weight_cache
from loftnn.state.initialising import initialise
from loftnn.state.transfer import Move, transfer
from loftnn.state.weight_files import Stored, download, is_hub_name
from loftnn.state.weight_source import Contents, match
from loftnn.units import format_bytes

log = logging.getLogger("loftnn.weights")

WeightsLike = PathLike | Callable[[nn.Module], Any]


class NewWeightsWarning(UserWarning):
    """The stored tensors and the model's are not the same set."""


class Weights:
    """A model's first values. Every rank makes one, which checks the source and reads no values.

    A rank that is `rejoining` is alone, and will get its values with the others' state.
    """

    def __init__(self, source: WeightsLike, state: ModelState, call: Call, rejoining: bool) -> None:
        self._state, self._rejoining = state, rejoining
        self._files: dict[str, Stored] = {}
        self._stored: dict[str, str] = {}  # from a tensor's first name to the one that has a value
        self._reader = 0
        self._is_function = callable(source)
        self._initialiser = source if callable(source) else pretrained.Initialiser(state)
        if callable(source):
            if not any(state[name].is_meta for name in state.first_name):
                raise InputError(
                    "weights= initialises the tensors on the meta device, and this model has none. "
                    "Build it under torch.device('meta'), or call model.apply yourself."
                )
        elif isinstance(source, (str, os.PathLike)):
            self._adopt(self._find(source, call), os.fspath(source))
        else:
            raise InputError(
                "weights must be a hub name, a folder, a safetensors file, or a function that "
                f"initialises a module, not a {type(source).__name__}."
            )

    def supplies(self, name: str) -> bool:
        """Whether the tensor gets its value from here, and does not keep the one it has."""
        return name in self._stored or self._state[name].is_meta

    def value(self, name: str) -> Tensor | None:
        """The value with which a tensor began, if this rank can read it."""
        if (key := self._stored.get(_weight_of(name))) not in self._files:
            return None
        try:
            return self._finished(_weight_of(name), self._files[key].read(None)).get(name)
        except (OSError, SafetensorError):  # the files have gone since
            return None

    def supply(self, call: Call, wanted: Mapping[str, Rows], seed: int) -> None:
        """Every rank calls this with the tensors that it needs, each with its rows.

        The values do not depend on what else is asked for. Rows become one of `state.slices`.
        """
        state, device = self._state, call.device
        own = {n: rows for n, rows in wanted.items() if self.supplies(n) and _weight_of(n) == n}
        fresh = {name: rows for name, rows in own.items() if name not in self._stored}
        for name, rows in own.items():
            if rows is not None and (name in fresh or not rows):
                if rows:
                    self._initialise([name], seed, device)
                whole = state[name].data
                state.replace(name, whole.to("meta"))
                part = (
                    whole[rows.start : rows.stop]
                    if rows
                    else torch.empty_like(whole[:0], device=device)
                )
                state.slices[name] = nn.Parameter(part.to(device, copy=True), False)
        self._initialise([name for name, rows in fresh.items() if rows is None], seed, device)
        stored = {n: rows for n, rows in own.items() if n not in fresh and (rows is None or rows)}
        if self._rejoining and not self._files:
            for name in stored:
                state.materialise(name, device)
        elif self._stored:
            self._fetch(call, stored)

    def _find(self, source: PathLike, call: Call) -> Contents:
        """Settles which rank reads the files: the lowest that has them, or else can get them."""
        label, errors, topic = os.fspath(source), list[str](), self._state.fingerprint()
        local = call.exchange(os.path.exists(source))  # noqa: PTH110
        from_hub = is_hub_name(source) and not any(local)

        def read(online: bool) -> Contents:
            folder = download(label, online) if from_hub else Path(source)
            self._files, contents = match(folder, label, self._state)
            return contents

        if self._rejoining and (known := weight_cache.recall([label, topic])):
            with contextlib.suppress(InputError):
                read(online=False)
            return Contents(*known)
        for rank in call.ranks if from_hub else [local.index(True) if any(local) else 0]:
            found: Any = None
            try:
                found = read(online=True) if call.rank == rank else None
            except InputError as error:
                found = str(error)
            if isinstance(found := call.exchange(found)[rank], str):
                errors.append(found)
                continue
            if call.rank != rank:
                with contextlib.suppress(InputError):
                    read(online=False)
            self._reader = rank
            weight_cache.remember([label, topic], found)
            return Contents(*found)
        raise InputError(errors[0])

    def _adopt(self, contents: Contents, label: str) -> None:
        state = self._state
        for names in contents.untied:
            state.untie(names)
        self._stored = {state.first_name[name]: name for name in reversed(contents.stored)}
        if (base := pretrained.base_of(state.model)) is not None:
            pretrained.adopt_generation_config(base, contents.generation_config)
            for name in (name for names in contents.untied for name in names):
                base.all_tied_weights_keys.pop(pretrained.base_names(state)[name], None)
        if new := list(dict.fromkeys(map(pretrained.plain_name, contents.new))):
            warnings.warn(
                f"{label} has no value of this shape for {_some(new)}. These are new, and need "
                "training.",
                NewWeightsWarning,
                stacklevel=2,
            )
        if contents.unused:
            warnings.warn(
                f"The model has no place for {_some(contents.unused)} of {label}. That is usual if "
                "its head is for another task. Else check that these are this model's weights.",
                NewWeightsWarning,
                stacklevel=2,
            )

    def _initialise(self, names: Sequence[str], seed: int, device: torch.device) -> None:
        if names:
            initialise(self._state, names, self._initialiser, seed, device, self._is_function)

    def _fetch(self, call: Call, own: Mapping[str, Rows]) -> None:
        reader, device = self._reader, call.device

        def read(name: str, rows: Rows) -> list[Tensor]:
            return [self._files[self._stored[name]].read(rows)]

        by_rank = from_json(call.exchange(to_json(own, classes=[range])), classes=[range])
        moves = [
            Move(name, rows, reader, rank)
            for rank, wanted in enumerate(by_rank)
            for name, rows in wanted.items()
        ]
        known: dict[tuple[str, Rows], list[Any]] = {}
        for move in (m for m in moves if call.rank == reader != m.sink and m[:2] not in known):
            (value,) = read(*move[:2])
            known[move[:2]] = [weight_cache.key_of(value), value.nbytes]
        offers = call.exchange([known.get(move[:2]) for move in moves])[reader]
        lacking = []
        for place, (name, rows, _, sink) in enumerate(moves):
            if sink == call.rank:
                found = read(name, rows)[0] if self._stored[name] in self._files else None
                if sink != reader and (
                    found is None or weight_cache.key_of(found) != offers[place][0]
                ):
                    found = weight_cache.load(offers[place][0])
                if found is None:
                    lacking.append(place)
                else:
                    self._install(name, rows, found, device)
        places = [place for found in call.exchange(lacking) for place in found]
        sizes = {moves[place]: offers[place][1] for place in places}
        total = sum(size for move, size in sizes.items() if call.rank in move[2:])
        label = (
            f"{'Sending' if call.rank == reader else 'Receiving'} {format_bytes(total)} of weights"
        )
        if total:
            log.info("%s", label)
        with progress(label, total, logged=False) as advance:

            def send(name: str, rows: Rows) -> list[Tensor]:
                advance((entry := read(name, rows))[0].nbytes)
                return entry

            for name, rows, (value,) in transfer(call, list(sizes), self._state, send):
                weight_cache.store(value.cpu())
                self._install(name, rows, value, device)
                advance(value.nbytes)

    def _install(self, name: str, rows: Rows, stored: Tensor, device: torch.device) -> None:
        for own, value in self._finished(name, stored).items():
            if rows is None:
                self._state.replace(own, value.to(device))
            else:
                self._state.slices[own] = nn.Parameter(value.to(device), False)

    def _finished(self, name: str, stored: Tensor) -> dict[str, Tensor]:
        """A copy in the model's dtype, or what a quantized layer keeps of it."""
        path, _, attribute = name.rpartition(".")
        layer = self._state.modules[path]
        if attribute == "weight" and quantized.format_of(layer).get("arrives"):
            return {f"{path}.{own}": v for own, v in quantized.quantize(layer, stored).items()}
        return {name: stored.to(self._state[name].dtype, copy=True)}


def _weight_of(name: str) -> str:
    """For the scales of a quantized layer, the name of its weight. Any other name stays."""
    path, _, attribute = name.rpartition(".")
    return f"{path}.weight" if attribute.startswith(quantized.SCALES) else name


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 6} more" if names[6:] else ""
    return ", ".join(names[:6]) + more
