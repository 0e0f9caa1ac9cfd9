"""What transformers and peft know about a model's tensors: their stored names and first values.

Neither library is imported unless the model is one of theirs.
"""

import copy
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import nn

from loftnn.errors import InputError
from loftnn.graph.state import ModelState
from loftnn.runtime.ownership import Rows
from loftnn.state.weight_files import Stored

_WRAPPERS = re.compile(
    r"\.(token_adapter\.)?base_layer\b|\.original_module\b|\.modules_to_save\.[^.]+"
)
_OUTDATED = (r"rotary_emb\.inv_freq", r"position_ids$")  # buffers that old files have


def base_of(model: Any) -> Any:
    """The transformers model that this is, or that it adapts. None for any other."""
    base = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    library = sys.modules.get("transformers.modeling_utils")
    return base if library and isinstance(base, library.PreTrainedModel) else None


def has_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def plain_name(name: str) -> str:
    """The name of a module or a tensor, without the wrappers that peft has put around it."""
    return _WRAPPERS.sub("", name)


def base_names(state: ModelState) -> dict[str, str]:
    """For each tensor of the pretrained model, its name there. An adapter's tensors have none."""
    prefix = f"{state.module_names[base_of(state.model)]}.".removeprefix(".")
    adapters = tuple(
        f"{path}.{part}."
        for path, module in state.modules.items()
        if "base_layer" in module._modules
        for part in module._modules.keys() - {"base_layer"}
    )
    return {
        name: plain_name(name).removeprefix(prefix)
        for name in state.first_name
        if name.startswith(prefix) and not name.startswith(adapters)
    }


def is_in_head(state: ModelState, name: str) -> bool:
    """Whether a tensor of the pretrained model lies outside the body that all its tasks share."""
    base = base_of(state.model)
    body = base.base_model
    return body is not base and not name.startswith(f"{state.module_names[body]}.")


def converted(
    base: Any, keys: Collection[str], stored: Mapping[str, Stored]
) -> tuple[dict[str, Stored], list[str]]:
    """A file's tensors as `from_pretrained` renames, splits and merges them for the model's `keys`.

    Also gives the file's keys that have no place, less those that the model expects.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(base)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    place = base.base_model_prefix, dict.fromkeys(keys, True)
    found, unused, groups = {}, [], defaultdict(list)
    for key in sorted(stored, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters, *place)
        if target not in keys and key in keys:
            target, pattern = key, None
        if target not in keys:
            unused.append(key)
        elif pattern is None:
            found[target] = stored[key]
        else:
            groups[target].append((key, pattern))

    def convert(target: str, sources: Sequence[tuple[str, str]], real: bool) -> dict[str, Any]:
        rule: Any = copy.deepcopy(by_pattern[sources[0][1]])
        for key, pattern in sources:
            rule.add_tensor(
                target, key, pattern, stored[key].read(None) if real else stored[key].like
            )
        results = rule.convert(target, model=base, config=base.config).items()
        return {name: value[0] if isinstance(value, list) else value for name, value in results}

    def read(target: str, name: str, rows: Rows) -> Any:
        value = convert(target, groups[target], real=True)[name]
        return (value[rows.start : rows.stop] if rows else value).contiguous()

    for target, sources in groups.items():
        try:
            likes = convert(target, sources, real=False)
        except Exception as error:
            raise InputError(
                f"The stored tensors such as {sources[0][0]!r} do not make up {target!r}: {error}. "
                "Use the weights of this model."
            ) from None
        found |= {n: Stored(like, functools.partial(read, target, n)) for n, like in likes.items()}
    expected = (*_OUTDATED, *(base._keys_to_ignore_on_load_unexpected or ()))
    return found, [key for key in unused if not any(re.search(p, key) for p in expected)]


def adopt_generation_config(base: Any, stored: Mapping[str, Any]) -> None:
    """Takes the stored settings for `generate`, unless the script has made its own."""
    if stored and base.can_generate():
        kind = type(base.generation_config)
        if base.generation_config == kind.from_model_config(base.config):
            base.generation_config = kind.from_dict(dict(stored))


class Initialiser:
    """Initialises one module as transformers does, and at the model's root its adapters.

    Only tensors that are not on meta get values.
    """

    def __init__(self, state: ModelState) -> None:
        self._state, self._owners = state, dict[nn.Module, Any]()
        for module in state.modules.values():  # parents come first, so the innermost model counts
            if hasattr(type(module), "_init_weights"):
                self._owners |= dict.fromkeys(module.modules(), module)

    def __call__(self, module: nn.Module) -> None:
        if module in self._owners:
            self._owners[module]._init_weights(module)
        if module is self._state.model and has_adapters(module):
            for layer in module.modules():
                own = (p for n, p in layer.named_parameters() if not n.startswith("base_layer."))
                if "base_layer" in layer._modules and not all(p.is_meta for p in own):
                    self._reset(layer)

    def _reset(self, layer: Any) -> None:
        configs: Any = self._state.model.peft_config
        for name, config in configs.items():
            how = getattr(config, "init_lora_weights", None)
            if how not in (True, False, "gaussian") or config.use_dora:
                raise InputError(
                    f"The adapter {name!r} cannot be initialised on meta: only plain LoRA can, "
                    "with init_lora_weights True, False or 'gaussian'. Use that, or build the "
                    "model with its weights."
                )
            for part in (layer.lora_A, layer.lora_B):
                if name in part:
                    part[name].reset_parameters()
            layer.reset_lora_parameters(name, how or name in layer.lora_embedding_A)
