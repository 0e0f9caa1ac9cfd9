"""Running a model so that pieces of a batch can give the numbers that the whole batch gives."""

import functools
import inspect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from loftnn.trees import map_tensors

HEADS = 0.999  # a draw with which LayerDrop keeps its layer

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_dropout")
_DROPOUTS += ("feature_alpha_dropout",)  # type: ignore[assignment]
# The argument that holds the rate of dropout, by name and by place.
_RATES = {
    "scaled_dot_product_attention": ("dropout_p", 4),
    "multi_head_attention_forward": ("dropout_p", 10),
}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_DRAWS = {"rand": HEADS, "uniform": HEADS, "randn": 0.5, "normal": 0.5, "exponential": 1.0}
_DRAWS |= {"bernoulli": 1.0, "randint": 0, "random": 0, "multinomial": 0, "poisson": 1.0}
_ASSIGNMENTS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")
_CHANGED = {*_DROPOUTS, *_RATES, *_RECURRENT, *_DRAWS, *(f"{name}_like" for name in _DRAWS)}
_CHANGED |= {"batch_norm", "embedding", "rrelu", "gumbel_softmax", "randperm"}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@functools.lru_cache(4096)
def name_of(func: Any) -> str:
    """A torch function's name, alike for its variants: as a method, in place, and in a graph."""
    return str(getattr(func, "__name__", "")).partition(".")[0].strip("_")


@functools.cache
def _parameters(func: Any) -> dict[str, Any]:
    """The names of a torch function's parameters, with their defaults."""
    if schema := getattr(func, "_schema", None):
        return {argument.name: argument.default_value for argument in schema.arguments}
    try:
        return {name: p.default for name, p in inspect.signature(func).parameters.items()}
    except (TypeError, ValueError):
        return {}


def arguments_of(func: Any, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """The arguments of a torch call by name, as far as the function tells its names."""
    defaults = _parameters(func)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def writes_in_place(func: Any) -> bool:
    name = str(getattr(func, "__name__", "")).partition(".")[0]
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))


def is_coin(func: Any, result: Any) -> bool:
    """Whether a call has drawn one uniform number, as LayerDrop does for each layer."""
    return name_of(func) == "rand" and all(type(n) is int and n == 1 for n in result.shape)


class LoadedCoins(TorchFunctionMode):
    """Gives the draws of single numbers the values of `coins`, in turn."""

    def __init__(self, coins: Iterable[float] = (HEADS,)) -> None:
        super().__init__()
        self._coins = itertools.cycle(coins)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.fill_(next(self._coins)) if is_coin(func, result) else result


class Neutral(LoadedCoins):
    """Makes torch's random operations constant, and has BatchNorm take each sample by itself.

    With `dtype`, all that is computed in floats is computed in that. `has_narrowed` tells that
    an operation has lacked float64.
    """

    def __init__(self, dtype: torch.dtype | None = None, coins: Iterable[float] = (HEADS,)) -> None:
        super().__init__(coins)
        self._dtype, self.has_narrowed = dtype, False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not (self._dtype or name_of(func) in _CHANGED):
            return func(*args, **(kwargs or {}))
        name, args, kwargs = name_of(func), list(args), dict(kwargs or {})
        if self._dtype and name not in ("get", "set", "result_type"):
            if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
                return args[0].to(self._dtype)
            kept = int(writes_in_place(func))
            args[kept:] = map(self._widened, args[kept:])
            kwargs = {key: self._widened(value) for key, value in kwargs.items()}
        if name in _DROPOUTS:
            return (args[0] if args else kwargs["input"]) * 1
        if name == "batch_norm" and (given := arguments_of(func, args, kwargs)).get("training"):
            return _norm_of_each(given["input"], given["weight"], given["bias"])
        if name in _RATES:
            key, place = _RATES[name]
            if place < len(args):
                args[place] = 0.0
            else:
                kwargs[key] = 0.0
        elif name in _RECURRENT:
            args = [0.0 if isinstance(value, float) else value for value in args]
        elif name == "embedding":  # stand-ins share their memory, so none may be written to
            kwargs.pop("max_norm", None)
        elif name == "rrelu":
            return torch.nn.functional.leaky_relu(args[0], 0.25)
        elif name == "gumbel_softmax":
            return args[0].softmax(arguments_of(func, args, kwargs)["dim"])
        result = self._call(func, args, kwargs)
        if is_coin(func, result):
            result.fill_(next(self._coins))
        elif (draw := _DRAWS.get(name.removesuffix("_like"))) is not None:
            result.detach().fill_(draw)
        elif name == "randperm":  # it still shuffles, so that a shuffle of samples shows
            result.copy_(torch.arange(len(result), device=result.device).roll(1))
        if isinstance(result, Tensor) and not any(isinstance(x, Tensor) for x in args):
            return self._widened(result)
        return result

    def _call(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if self._dtype != torch.float64 or writes_in_place(func) or "ouble" not in str(error):
                raise
        args, kwargs = map_tensors(lambda x: x.float() if x.dtype in _FLOATS else x, (args, kwargs))
        self.has_narrowed = True
        return map_tensors(self._widened, func(*args, **kwargs))

    def _widened(self, value: Any) -> Any:
        if not self._dtype:
            return value
        if isinstance(value, torch.dtype):
            return self._dtype if value in _FLOATS else value
        is_narrow = isinstance(value, Tensor) and value.dtype in _FLOATS
        return value.to(self._dtype) if is_narrow and value.dtype != self._dtype else value


def _norm_of_each(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Keeps the scale of a deep model's values as BatchNorm does, but mixes no samples."""
    size = x.square().mean(list(range(1, x.dim())), keepdim=True)
    x, shape = x * (size + 1e-3).rsqrt(), [-1, *[1] * (x.dim() - 2)]
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)
