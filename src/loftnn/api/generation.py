"""`Trainer.generate`: transformers' own loop, in which each forward pass is a command."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from loftnn.engine import commands
from loftnn.engine.engine import Command, Engine
from loftnn.engine.local_data import NoSamples
from loftnn.errors import InputError
from loftnn.state.pretrained import base_of
from loftnn.trees import map_tensors

Run = Callable[[Command], Any]

_REFUSED = {
    **dict.fromkeys(
        (
            "assistant_model",
            "cache",
            "cache_implementation",
            "guidance_scale",
            "inputs_embeds",
            "past_key_values",
            "prompt_lookup_num_tokens",
        ),
        "a cut model keeps no cache",
    ),
    **dict.fromkeys(
        ("encoder_outputs", "output_attentions", "output_hidden_states"),
        "only logits leave a stage",
    ),
    "max_time": "the ranks would stop at different tokens",
}


def generate(engine: Engine, run: Run, inputs: Any, options: dict[str, Any]) -> Any:
    """Every rank with data calls this. With local data, one that has no prompt passes None."""
    base = base_of(engine.state.model)
    if base is None or not base.can_generate():
        raise InputError(
            f"generate() is for a transformers model that generates, and this is a "
            f"{type(engine.state.model).__name__}. Use predict()."
        )
    for name, reason in _REFUSED.items():
        if options.get(name) is not None and options[name] is not False:
            raise InputError(f"generate() cannot take {name}, since {reason}. Leave it out.")
    if not (isinstance(inputs, Tensor) or (inputs is None and engine.local_data)):
        raise InputError(
            f"generate() takes a tensor of tokens, not a {type(inputs).__name__}. For what a "
            "tokenizer gave, call generate(**batch)."
        )
    result = None
    if inputs is not None:
        inputs, options = map_tensors(Tensor.cpu, (inputs, options))
        if base.config.is_encoder_decoder:  # the source rides along in the place of its encoding
            from transformers.modeling_outputs import BaseModelOutput

            options["encoder_outputs"] = BaseModelOutput(last_hidden_state=inputs)
        with contextlib.nullcontext() if engine.local_data else _common_generator(run):
            result = _stand_in(base, run).generate(inputs, **{**options, "use_cache": False})
    with contextlib.suppress(NoSamples):  # other ranks may have longer texts to finish
        while engine.local_data and engine.local_data.data_ranks[1:]:
            run(commands.PredictLast(((None, None),)))
    return result


def _stand_in(base: Any, run: Run) -> Any:
    """A model like `base` that is on the CPU, and whose passes run on all ranks."""
    from transformers.modeling_outputs import CausalLMOutputWithPast

    def call(_: Any, **inputs: Any) -> Any:
        if encoded := inputs.pop("encoder_outputs", None):
            inputs[base.main_input_name] = encoded.last_hidden_state
        given = {name: value for name, value in inputs.items() if value is not None}
        outputs = run(commands.PredictLast(((given, None),)))
        return CausalLMOutputWithPast(logits=outputs["logits"].cpu())

    members = {"__call__": call, "device": torch.device("cpu"), "__module__": type(base).__module__}
    stand_in = copy.copy(base)
    stand_in.__class__ = type(type(base).__name__, (type(base),), members)
    return stand_in


@contextlib.contextmanager
def _common_generator(run: Run) -> Iterator[None]:
    """All ranks sample from the lowest one's generator. Those that had another get theirs back."""
    own, common = torch.get_rng_state(), run(commands.ShareGenerator())
    torch.set_rng_state(common)
    try:
        yield
    finally:
        if not torch.equal(own, common):
            torch.set_rng_state(own)
