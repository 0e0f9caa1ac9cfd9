"""Matching stored tensors to a model's own, on a rank that can read the files."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from loftnn.errors import InputError
from loftnn.graph import quantized
from loftnn.graph.state import ModelState
from loftnn.net.packing import digest
from loftnn.state import pretrained
from loftnn.state.weight_files import Stored, read_index, read_json


class Contents(NamedTuple):
    """What the rank with the files tells the others. Every field is JSON."""

    stored: list[str]  # the names that have a value there
    new: list[str]  # those that a pretrained model gets afresh, such as its head
    unused: list[str]  # the keys that the model has no place for
    untied: list[list[str]]  # names that leave their tie, since they are stored with other values
    generation_config: dict[str, Any]


def match(source: Path, label: str, state: ModelState) -> tuple[dict[str, Stored], Contents]:
    """The stored tensor for each name of the model that has one. Raises if they do not fit it."""
    stored, base = read_index(source), pretrained.base_of(state.model)
    saved = [n for n in state.model.state_dict() if n in state.first_name]
    saved = [name for name in saved if quantized.SCALES not in name]
    found = {key: stored[key] for key in stored if key in state.first_name}
    unused, generation_config = [key for key in stored if key not in found], {}
    if base is not None:
        if source.is_dir() and "quantization_config" in read_json(source / "config.json"):
            raise _quantized(label)
        generation_config = read_json(source / "generation_config.json") if source.is_dir() else {}
        names = pretrained.base_names(state)
        if base is state.model or not found:  # else the file has the adapted model's own names
            keys = {names[name] for name in saved if name in names}
            by_key, unused = pretrained.converted(base, keys, stored)
            found |= {name: by_key[key] for name, key in names.items() if key in by_key}
            found = {name: value for name, value in found.items() if name in saved}
    for name, (like, _) in list(found.items()):
        form = quantized.format_of(state.model.get_submodule(name.rpartition(".")[0]))
        arrives = name.endswith(".weight") and form.get("arrives")
        shape = form["shape"] if arrives else list(state[name].shape)
        is_float = arrives or state[name].is_floating_point()
        if like.dtype != state[name].dtype and is_float and like.element_size() == 1:
            raise _quantized(label)
        if list(like.shape) != shape or (like.is_floating_point() and not is_float):
            if base is None or not pretrained.is_in_head(state, name):
                raise InputError(
                    f"{name!r} is {list(like.shape)} in {label}, and {shape} in the model. Use the "
                    "weights of this model."
                )
            del found[name]
    have = {state.first_name[name] for name in found}
    missing = [name for name in saved if state.first_name[name] not in have]
    if base is not None:
        missing = [name for name in missing if name in names]
        lacking = sum(state[n].numel() for n in missing if not pretrained.is_in_head(state, n))
    if missing and (base is None or lacking > sum(math.prod(s.like.shape) for s in found.values())):
        raise InputError(
            f"{label} lacks {len(missing)} of the model's tensors, such as {missing[0]!r}. It has "
            f"{list(stored)[:3]}. Use the weights of this model, under its own names."
        )
    untied = [] if base is None else _untied(state, found)
    return found, Contents(list(found), missing, unused, untied, generation_config)


def _quantized(label: str) -> InputError:
    return InputError(
        f"{label} is quantized, and its values are wrong without their scales. Use the weights in "
        "16 or 32 bits."
    )


def _untied(state: ModelState, found: dict[str, Stored]) -> list[list[str]]:
    """The groups of tied names whose values are not those of their first, as in Flan-T5."""
    ties, groups = defaultdict(list), []
    for name, first in state.first_name.items():
        if name in found:
            ties[first].append(name)
    for names in (names for names in ties.values() if names[1:]):
        by_value = defaultdict(list)
        for name in names:
            by_value[digest(found[name].read(None))].append(name)
        groups += list(by_value.values())[1:]
    return groups
