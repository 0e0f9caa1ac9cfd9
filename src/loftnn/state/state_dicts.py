"""torch's state dicts for a distributed model: this rank's part, or the whole from all ranks."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from loftnn.errors import InputError
from loftnn.graph import quantized, randomness
from loftnn.graph.state import ModelState
from loftnn.net.packing import digest
from loftnn.runtime.ownership import whole_on
from loftnn.state.distributed_model import PARTIAL_WARNING, DistributedModel
from loftnn.state.transfer import fetch

_COMPILED_PREFIX = "_orig_mod."


def local_state_dict(model: DistributedModel, **options: Any) -> dict[str, Any]:
    """This rank's part. `options` are those of `Module.state_dict`."""
    entries = _entries(model.state, **options)
    for name in _foreign(model):
        entries.pop(options.get("prefix", "") + name, None)
    return dict(entries) if "destination" not in options else entries


def load_state_dict(model: DistributedModel, entries: Mapping[str, Any], strict: bool) -> Any:
    """Takes this rank's part out of `entries`, or raises before anything is loaded."""
    foreign, known = _foreign(model), _entries(model.state)
    given = {name.removeprefix(_COMPILED_PREFIX): value for name, value in entries.items()}
    given = {name: value for name, value in given.items() if name not in foreign}
    missing = [name for name in known if name not in given and name not in foreign]
    unexpected = [name for name in given if name not in known]
    misshapen = [
        f"{name} is {list(value.shape)} instead of {list(known[name].shape)}"
        for name, value in given.items()
        if isinstance(known.get(name), Tensor) and value.shape != known[name].shape
    ]
    if misshapen or (strict and (missing or unexpected)):
        raise InputError(
            f"The state dict does not fit rank {model.job.rank}'s part of the model, and nothing "
            f"was loaded. Missing: {missing[:5]}. Unexpected: {unexpected[:5]}. Other shapes: "
            f"{misshapen[:5]}. Give it the whole model's state, or this rank's own."
        )
    before = _digest(model)
    result = model.state.model.load_state_dict(given, strict=False)
    result.missing_keys[:] = missing
    if (after := _digest(model)) != before:
        model.loaded = after
    return result


def full_state_dict(model: DistributedModel, ranks: Sequence[int] | None = None) -> dict[str, Any]:
    """Every rank calls this. `ranks`, or all, get a copy of the whole state on the CPU."""
    state, ranks = model.state, ranks or model.job.transport.ranks
    wanted = whole_on(saved_names(state).values(), ranks)
    with model.job.call("collecting the whole state") as call:
        tensors = fetch(call, state, model.holders, wanted)
        call.exchange()
    if model.job.rank not in ranks:
        return {}
    for name in wanted:
        tensor = tensors.get(name, state[name]).detach()
        tensors[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    entries = _entries(state).items()
    whole = {name: tensors.get(state.first_name.get(name, ""), value) for name, value in entries}
    return quantized.in_library_form(state.model, whole)


def saved_names(state: ModelState) -> dict[str, str]:
    """The names of the tensors in the model's state dict, each with its first name."""
    return {name: state.first_name[name] for name in _entries(state) if name in state.first_name}


def _entries(state: ModelState, **options: Any) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", PARTIAL_WARNING)
        entries: dict[str, Any] = state.model.state_dict(**options)
    return entries


def _foreign(model: DistributedModel) -> set[str]:
    return {name for name, first in model.state.first_name.items() if first not in model.owned}


def _digest(model: DistributedModel) -> str:
    return str(randomness.seed_from(*(digest(model.state[name]) for name in model.owned)))
