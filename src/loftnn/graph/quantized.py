"""Frozen linear layers in 8 and 4 bits, as plain named tensors and one traceable operation.

bitsandbytes and torchao hide a layer's scales in its weight or in Python objects, where they could
be neither counted, moved nor traced. While LoftNN has such a layer, `weight` holds its integers,
and parameters beside it hold its scales.
"""

import contextlib
import copy
import functools
import importlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from loftnn.accelerator import autocast_dtype
from loftnn.errors import InputError
from loftnn.units import dtype_name

SCALES = "weight_scales"  # the start of those parameters' names
_FORMAT = "quantization"  # the module's attribute that says how to read them, as JSON
_BLOCK = 64
Format = dict[str, Any]


def expose(model: Any) -> None:
    """Turns the quantized layers of bitsandbytes and of torchao into plain tensors."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        weight: Any = module._parameters.get("weight") if isinstance(module, nn.Linear) else None
        if read := _READERS.get(type(weight).__name__):
            _install(module, *read(module, weight))


def restore(model: nn.Module) -> None:
    """Gives each exposed layer that has its values back to its library."""
    for module in model.modules():
        form = format_of(module)
        if form and not form.get("arrives") and not module.get_parameter("weight").is_meta:
            data, *scales = (module._parameters.pop(name).data for name in tensor_names(module))  # type: ignore[union-attr]
            del vars(module)["forward"], vars(module)[_FORMAT]
            module.weight = _library_weight(module, data, scales, form)


def in_library_form(model: nn.Module, entries: dict[str, Any]) -> dict[str, Any]:
    """A whole state dict, with each exposed layer as its library would store it."""
    for path, module in model.named_modules():
        if (form := format_of(module)) and not form.get("arrives"):
            layer, prefix = copy.copy(module), f"{path}.".removeprefix(".")
            layer._parameters = {
                name: old if old is None else nn.Parameter(entries.pop(prefix + name), False)
                for name, old in module._parameters.items()
            }
            restore(layer)
            entries.update(layer.state_dict(prefix=prefix))
    return entries


@contextlib.contextmanager
def exposed(model: nn.Module) -> Iterator[None]:
    expose(model)
    try:
        yield
    finally:
        restore(model) if isinstance(model, nn.Module) else None


def quantize_on_arrival(layer: nn.Linear, bits: int) -> None:
    """Makes a layer on meta keep its weight in that many bits, once `weights=` gives it one.

    8 bits are integers with a scale for each row, and 4 bits are bitsandbytes' NF4 (Dettmers et
    al., QLoRA, 2023).
    """
    shape, count = list(layer.weight.shape), layer.weight.numel()
    form: Format = {"shape": shape, "dtype": dtype_name(layer.weight.dtype), "arrives": True}
    empty = functools.partial(torch.empty, device="meta")
    if bits == 8:
        tensors = [empty(shape, dtype=torch.int8), empty(shape[0], 1, dtype=layer.weight.dtype)]
        return _install(layer, tensors, {**form, "kind": "int8"})
    tensors = [empty(-(-count // 2), 1, dtype=torch.uint8), empty(-(-count // _BLOCK)), empty(16)]
    _install(layer, tensors, {**form, "kind": "nf4", "blocks": [_BLOCK], "compute": None})


def quantize(layer: nn.Module, weight: Tensor) -> dict[str, Tensor]:
    """The values of the tensors of a layer that quantizes on arrival, by name."""
    form = format_of(layer)
    weight = weight.to(getattr(torch, form["dtype"]))
    if form["kind"] == "int8":
        scales = weight.abs().amax(1, keepdim=True).clamp_min(1e-12) / 127
        tensors = [(weight / scales).round_().clamp_(-127, 127).to(torch.int8), scales]
    else:
        data, state = _bnb().functional.quantize_4bit(weight, blocksize=_BLOCK, quant_type="nf4")
        tensors = [data, state.absmax, state.code]
    return dict(zip(tensor_names(layer), tensors, strict=True))


def format_of(module: nn.Module) -> Format:
    """How the layer is quantized. It is empty for any other module."""
    text = vars(module).get(_FORMAT)
    return dict(json.loads(text)) if text and f"{SCALES}_0" in module._parameters else {}


def tensor_names(layer: nn.Module) -> list[str]:
    return ["weight", *(name for name in layer._parameters if name.startswith(SCALES))]


def _install(module: nn.Module, tensors: Sequence[Tensor], form: Format) -> None:
    names = ["weight", *(f"{SCALES}_{n}" for n in range(len(tensors) - 1))]
    for name, tensor in zip(names, tensors, strict=True):
        module._parameters[name] = nn.Parameter(tensor.data, requires_grad=False)
    vars(module).update({_FORMAT: json.dumps(form), "forward": functools.partial(_forward, module)})


def _forward(layer: Any, x: Tensor) -> Tensor:
    weight, *scales = (getattr(layer, name) for name in tensor_names(layer))
    x = x.to(autocast_dtype(x.device) or x.dtype)
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    result: Tensor = _linear(x, weight, scales, bias, vars(layer)[_FORMAT], layer.training)
    return result


def _bnb() -> Any:
    try:
        return importlib.import_module("bitsandbytes")
    except ImportError:
        raise InputError("Weights in 4 bits need bitsandbytes: pip install bitsandbytes") from None


def _read_4bit(module: Any, weight: Any) -> tuple[list[Tensor], Format]:
    state, data = weight.quant_state, weight.data
    if state is None:
        raise InputError("A 4-bit layer is not quantized yet. Move the model to its device first.")
    if getattr(state, "packing_format_for_cpu", False):  # an evaluation has repacked it
        module.state_dict()
        state, data = weight.quant_state, weight.data
    tensors, blocks = [data, state.absmax, state.code], [state.blocksize]
    if state.nested:
        tensors += [state.state2.absmax, state.state2.code, state.offset.reshape(1)]
        blocks.append(state.state2.blocksize)
    module.quant_state = None
    compute = module.compute_dtype and dtype_name(module.compute_dtype)
    form = {"shape": list(state.shape), "dtype": dtype_name(state.dtype), "compute": compute}
    return tensors, {**form, "kind": state.quant_type, "blocks": blocks}


def _read_llm_int8(module: Any, weight: Any) -> tuple[list[Tensor], Format]:
    scales = module.state.SCB if weight.SCB is None else weight.SCB
    if scales is None or weight.has_fp16_weights:
        raise InputError(
            "An 8-bit layer still has its float weights. Use has_fp16_weights=False, and move the "
            "model to its device first."
        )
    module.state.reset_grads()
    return [weight.data, scales], {"kind": "llm.int8", "threshold": module.state.threshold}


def _read_torchao(_: Any, weight: Any) -> tuple[list[Tensor], Format]:
    shifted = weight.zero_point is not None and bool(weight.zero_point.any())
    if shifted or weight.act_quant_kwargs or weight.act_pre_scale is not None:
        raise InputError("Of torchao's int8, only Int8WeightOnlyConfig can train. Use that.")
    form = {"kind": "int8", "dtype": dtype_name(weight.dtype), "block": list(weight.block_size)}
    return [weight.qdata, weight.scale], form


_READERS = {"Params4bit": _read_4bit, "Int8Params": _read_llm_int8, "Int8Tensor": _read_torchao}


def _library_weight(module: Any, data: Tensor, scales: list[Tensor], form: Format) -> Any:
    if form["kind"] == "int8":
        kind = importlib.import_module("torchao.quantization").Int8Tensor
        weight = kind(data, scales[0], form["block"], getattr(torch, form["dtype"]))
        return nn.Parameter(weight, requires_grad=False)
    if form["kind"] == "llm.int8":
        return _bnb().nn.Int8Params(data, False, CB=data, SCB=scales[0])
    state = module.quant_state = _4bit_state(scales, form)
    return _bnb().nn.Params4bit(
        data, False, state, state.blocksize, state.nested, form["kind"], data.dtype, module, True
    )


def _4bit_state(scales: Sequence[Tensor], form: Format) -> Any:
    state, (block, *nested) = _bnb().functional.QuantState, form["blocks"]
    inner = offset = None
    if nested:
        inner = state(scales[2], code=scales[3], blocksize=nested[0], dtype=torch.float32)
        offset = scales[4][0]
    shape, dtype = torch.Size(form["shape"]), getattr(torch, form["dtype"])
    return state(scales[0], shape, scales[1], block, form["kind"], dtype, offset, inner)


def _times_weight(
    x: Tensor, data: Tensor, scales: Sequence[Tensor], form: Format, back: bool
) -> Tensor:
    """The product with the dequantized weight, which lives only that long."""
    if form["kind"] == "llm.int8":
        weight = data.to(x.dtype).mul_(scales[0].unsqueeze(1) / 127)
    elif form["kind"] == "int8":
        factors = scales[0].reshape(scales[0].shape[0] if scales[0].dim() else 1, -1, 1)
        blocks = data.to(x.dtype).view(len(data), factors.shape[1], -1)
        weight = blocks.mul_(factors).view(data.shape)
    else:
        weight = _bnb().functional.dequantize_4bit(data, _4bit_state(scales, form))
    dtype = getattr(torch, form.get("compute") or dtype_name(x.dtype))
    weight = weight.to(dtype)
    return functional.linear(x.to(dtype), weight.T if back else weight).to(x.dtype)


@torch.library.custom_op("loftnn::quantized_linear", mutates_args=())
def _linear(
    x: Tensor, data: Tensor, scales: list[Tensor], bias: Tensor | None, text: str, training: bool
) -> Tensor:
    form = json.loads(text)
    if form["kind"] == "llm.int8":  # it may round the activations too
        state = _bnb().MatmulLtState()
        vars(state).update(CB=data, SCB=scales[0], has_fp16_weights=False, is_training=training)
        result: Tensor = _bnb().matmul(x, data, None, state, form["threshold"], bias)
        return result.to(x.dtype)
    product = _times_weight(x, data, scales, form, back=False)
    return product if bias is None else product.add_(bias)


@_linear.register_fake
def _(x: Tensor, data: Tensor, _scales: Any, _bias: Any, text: str, _training: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], json.loads(text).get("shape", data.shape)[0]))


def _keep(ctx: Any, inputs: Any, output: Tensor) -> None:
    _, data, scales, _, ctx.text, _ = inputs
    ctx.save_for_backward(data, *scales)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    data, *scales = ctx.saved_tensors
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = _times_weight(gradient, data, scales, json.loads(ctx.text), back=True)
    if ctx.needs_input_grad[3]:
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
    return of_x, None, [None] * len(scales), of_bias, None, None


_linear.register_autograd(_backward, setup_context=_keep)
