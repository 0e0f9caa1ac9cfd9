"""Building a pretrained model on meta, from a description that one rank can send to the others."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from loftnn.errors import InputError
from loftnn.graph.quantized import quantize_on_arrival

# For each kind of task, its class in transformers and its name in peft.
_KINDS = {
    "causal": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "seq2seq": ("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
    "classify": ("AutoModelForSequenceClassification", "SEQ_CLS"),
    "images": ("AutoModelForImageClassification", None),
}
_FETCHING_CODE = ("auto_map", "attn_implementation", "experts_implementation", "custom_pipelines")


class Blueprint(NamedTuple):
    """All that it takes to build the model. It refuses a `config` that names code to fetch."""

    kind: str
    config: dict[str, Any]
    lora_rank: int | None = None
    trained_modules: list[str] | None = None  # beside the adapters
    bits: int | None = None

    def build(self) -> Any:
        auto, task_type = _KINDS[self.kind]
        for key in _keys_with_code(self.config):
            raise InputError(f"The model's configuration has {key!r}, which could fetch code.")
        config = transformers.CONFIG_MAPPING[self.config["model_type"]].from_dict(self.config)
        with torch.device("meta"):
            model = getattr(transformers, auto).from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
            if self.lora_rank:
                model = self._adapted(model, task_type, self.lora_rank)
        return model.train()

    def _adapted(self, model: Any, task_type: str | None, rank: int) -> Any:
        is_transposed = any(isinstance(m, transformers.Conv1D) for m in model.modules())
        settings = peft.LoraConfig(
            task_type=task_type,
            r=rank,
            lora_alpha=2 * rank,
            target_modules="all-linear",
            modules_to_save=self.trained_modules or None,
            fan_in_fan_out=is_transposed,
        )
        try:
            adapted = peft.get_peft_model(model, settings)
        except ValueError as error:
            raise InputError(f"LoRA does not fit this model ({error}). Drop --lora.") from None
        if self.bits:
            inner = (getattr(m, "base_layer", None) for m in adapted.modules())
            if not (layers := [layer for layer in inner if isinstance(layer, nn.Linear)]):
                raise InputError("This model has no nn.Linear layers to quantize. Drop --bits.")
            for layer in layers:
                quantize_on_arrival(layer, self.bits)
        return adapted


def supports(config: Any, kind: str) -> bool:
    mapping = getattr(transformers, _KINDS[kind][0])._model_mapping
    # An encoder has a causal class too, which looks ahead unless it is made a decoder.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return type(config) in mapping and not (kind == "causal" and is_encoder)


def loss_fn(outputs: Any, targets: Tensor) -> Tensor:
    return functional.cross_entropy(outputs.logits.flatten(0, -2), targets.flatten())


@contextlib.contextmanager
def loading(name: str, what: str) -> Iterator[None]:
    """Surrounds a `from_pretrained`, whose errors are of many kinds."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        remedy = "Check how the name is spelt on the Hugging Face hub, or give the model's folder."
        if "trust_remote_code" in str(error):
            reason, remedy = "it needs code of its own", "LoftNN runs none: choose another model."
        raise InputError(
            f"Cannot load the {what} of {name}: {reason.rstrip('.')}. {remedy}"
        ) from None


def without_code(value: Any) -> Any:
    """A configuration without the entries through which transformers fetches code."""
    if isinstance(value, dict):
        return {key: without_code(item) for key, item in value.items() if not _fetches_code(key)}
    return type(value)(map(without_code, value)) if type(value) in (list, tuple) else value


def _keys_with_code(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from filter(_fetches_code, value)
        value = list(value.values())
    for item in value if isinstance(value, (list, tuple)) else ():
        yield from _keys_with_code(item)


def _fetches_code(key: Any) -> bool:
    return any(word in str(key) for word in _FETCHING_CODE)
