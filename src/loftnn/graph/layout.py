"""Whether a model can run with its convolutions in the channels-last layout."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from loftnn.accelerator import is_gpu, without_tf32
from loftnn.graph.inputs import Batch
from loftnn.graph.sandbox import StandIns
from loftnn.graph.state import ModelState
from loftnn.graph.trial import without_saving
from loftnn.graph.verification import is_close
from loftnn.trees import tensors_in


def gains_from_channels_last(state: ModelState, device: torch.device) -> bool:
    """Whether the model has convolutions that run faster with channels-last weights.

    oneDNN and cuDNN convolve in that layout, and convert from any other on every call.
    """
    weights = [m.weight for m in state.modules.values() if isinstance(m, nn.Conv2d)]
    return (
        bool(weights)
        and all(weight.dtype != torch.float64 for weight in weights)
        and (is_gpu(device) or torch.backends.mkldnn.is_available())
    )


def allows_channels_last(state: ModelState, sample: Batch, device: torch.device) -> bool:
    """Whether the model gives the same outputs with channels-last weights, by trying both.

    Code that relies on strides, as `view` does, raises or gives other outputs.
    """
    addresses = [w.data_ptr() for w in state.weights() if w.dim() == 4 and w.data_ptr()]
    if len(set(addresses)) < len(addresses):
        return False  # two parameters on the same memory would each get their own
    before, state.channels_last = state.channels_last, True
    try:
        stand_ins = StandIns(state, device)
        for evaluating in (False, True):
            found = []
            for layout in (contextlib.nullcontext(), _UsualLayout()):
                with stand_ins.installed(), without_saving(), without_tf32(), layout:
                    if evaluating:
                        state.model.eval()
                    found.append(tensors_in(sample.resized(3, device).call_model(state.model)))
            if not all(is_close(*pair) for pair in zip(*found, strict=True)):
                return False
    except Exception:
        return False
    finally:
        state.channels_last = before
    return True


class _UsualLayout(TorchFunctionMode):
    """Gives each operation contiguous copies of its weights, so only one copy exists at a time."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        usual = (
            x.clone(memory_format=torch.contiguous_format)
            if isinstance(x, nn.Parameter) and x.dim() == 4
            else x
            for x in args
        )
        return func(*usual, **(kwargs or {}))
