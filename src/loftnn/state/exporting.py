"""Writing a distributed model as the folder that transformers or peft loads, tensor by tensor."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loftnn.errors import InputError
from loftnn.files import atomic_write
from loftnn.graph import quantized
from loftnn.graph.state import ModelState
from loftnn.progress_bar import progress
from loftnn.state import pretrained
from loftnn.state.distributed_model import DistributedModel
from loftnn.state.gathering import gather
from loftnn.state.state_dicts import saved_names
from loftnn.state.store import MemoryBudget
from loftnn.state.transfer import parts_of
from loftnn.state.weight_files import WEIGHTS, write_tensors

Tensors = Iterable[tuple[str, Tensor]]


def save_pretrained(model: DistributedModel, folder: Path, budget: MemoryBudget) -> None:
    """Every rank calls this, and the lowest writes. Any other model gets its weights file."""
    state, is_adapted = model.state, pretrained.has_adapters(model.state.model)
    with model.job.call("saving the model") as call, progress("Saving the model"):
        names = {} if call.rank else (_adapter_names if is_adapted else _model_names)(state)
        firsts = call.exchange(list(dict.fromkeys(names.values())))[0]
        parts = parts_of({name: model.holders[name] for name in firsts})
        entries = gather(call, parts, state, lambda name, _: [None, state.local(name)], budget)
        aliases = defaultdict(list)
        for name, first in names.items():
            aliases[first].append(name)
        tensors = ((name, e[1].detach().cpu()) for first, e in entries for name in aliases[first])
        try:
            if call.rank:
                list(entries)  # it only sends
            elif is_adapted:
                folder.mkdir(parents=True, exist_ok=True)
                adapted: Any = state.model
                adapted.save_pretrained(str(folder), state_dict=_outline(state) | dict(tensors))
            else:
                _write_model(state, folder, {n: _on_meta(state[n]) for n in names}, tensors)
        except OSError as error:
            raise InputError(
                f"Cannot write to {folder}: {error.strerror or error}. Choose another folder."
            ) from None
        call.exchange()


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _outline(state: ModelState) -> dict[str, Tensor]:
    return {name: _on_meta(state[name]) for name in saved_names(state)}


def _adapter_names(state: ModelState) -> dict[str, str]:
    """What peft will look for, each with its first name."""
    from peft import get_peft_model_state_dict

    outline, model = _outline(state), state.model
    configs: Any = model.peft_config
    chosen = (get_peft_model_state_dict(model, dict(outline), name) for name in configs)
    saved = {id(tensor) for found in chosen for tensor in found.values()}
    return {
        name: state.first_name[name]
        for name, tensor in outline.items()
        if id(tensor) in saved or state[name].requires_grad
    }


def _model_names(state: ModelState) -> dict[str, str]:
    """The names for the file, each with its first name. transformers ties the rest anew."""
    names, base = saved_names(state), pretrained.base_of(state.model)
    if any(quantized.SCALES in name for name in names):
        raise InputError("A quantized model can save only an adapter. Train one, with peft.")
    ties = {} if base is None else base.all_tied_weights_keys
    ignored = () if base is None else base._keys_to_ignore_on_save or ()
    return {
        name: first
        for name, first in names.items()
        if name not in ignored and not (name in ties and names.get(ties[name]) == first)
    }


def _write_model(
    state: ModelState, folder: Path, outline: dict[str, Tensor], tensors: Tensors
) -> None:
    if (base := pretrained.base_of(state.model)) is not None:
        from transformers.core_model_loading import revert_weight_conversion

        tensors = _in_stored_form(base, outline, tensors)
        outline = revert_weight_conversion(base, outline)
    with atomic_write(folder / WEIGHTS) as partial:
        write_tensors(partial, outline, tensors)
    if base is not None:
        base.config.dtype, base.config.architectures = base.dtype, [type(base).__name__]
        base.config.save_pretrained(folder)
        if base.can_generate():
            base.generation_config.save_pretrained(folder)


def _in_stored_form(
    base: Any, names: Iterable[str], tensors: Tensors
) -> Iterator[tuple[str, Tensor]]:
    """Undoes what loading has renamed, split and merged. Parts of a tensor wait for the rest."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = getattr(base, "_weight_conversions", None) or get_model_conversion_mapping(base)
    converters: Any = [
        r.reverse_transform() for r in rules[::-1] if isinstance(r, loading.WeightConverter)
    ]
    group_of = {name: loading.rename_source_key(name, [], converters)[0] for name in names}
    lacking, waiting = defaultdict(set), defaultdict[str, dict[str, Tensor]](dict)
    for name, group in group_of.items():
        lacking[group].add(name)
    for name, tensor in tensors:
        waiting[group := group_of[name]][name] = tensor
        lacking[group].remove(name)
        if not lacking[group]:
            yield from loading.revert_weight_conversion(base, waiting.pop(group)).items()
