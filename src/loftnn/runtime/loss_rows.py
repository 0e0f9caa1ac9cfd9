"""Telling whether a loss treats each sample by itself, from the torch calls that compute it.

It knows the operations that keep the samples apart. Any other leaves a doubt, which the split check
then settles by trying.
"""

import functools
import zlib
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from loftnn.graph.neutral import arguments_of
from loftnn.trees import flatten, tensors_in

# Operations along dimensions: the place of the argument that names those, and its default.
_ALONG: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("sum", "mean", "nansum", "nanmean", "prod", "var", "std"), (1, None)),
    **dict.fromkeys(("max", "min", "amax", "amin", "argmax", "argmin", "any", "all"), (1, None)),
    **dict.fromkeys(("logsumexp", "softmax", "log_softmax", "cumsum", "flip"), (1, None)),
    **dict.fromkeys(("gather", "scatter", "select", "narrow", "index_select"), (1, None)),
    **dict.fromkeys(("norm", "linalg_vector_norm", "roll", "take_along_dim"), (2, None)),
    **dict.fromkeys(("cat", "concat", "stack", "unbind", "unsqueeze"), (1, 0)),
    **dict.fromkeys(("sort", "argsort", "squeeze"), (1, -1)),
    **dict.fromkeys(("chunk", "split"), (2, 0)),
    **dict.fromkeys(("normalize", "cosine_similarity"), (2, 1)),
    "topk": (2, -1),
}
_ARRANGING = ("cat", "concat", "stack", "squeeze", "unsqueeze")
_RESHAPING = ("view", "reshape", "flatten", "unflatten", "view_as", "reshape_as", "expand")
_ELEMENTWISE = {"to", "float", "double", "half", "bfloat16", "long", "int", "bool", "type", "cpu"}
_ELEMENTWISE |= {"type_as", "contiguous", "detach", "clone", "and", "or", "xor", "invert", "pad"}
_ELEMENTWISE |= {"rdiv", "rtruediv", "rpow", "floordiv", "mod", "log_sigmoid", "expand_as", "relu"}
_ELEMENTWISE |= {"masked_fill", "masked_select", "where", "setitem", "kl_div", "pairwise_distance"}
# These take each sample of their first argument by itself.
_LAYERS = ("linear", "matmul", "conv1d", "conv2d", "conv3d", "embedding", "one_hot", "interpolate")
_LAYERS += ("layer_norm", "group_norm", "avg_pool2d", "max_pool2d")  # type: ignore[assignment]
_COUNTING = ("bincount", "unique", "histc", "searchsorted", "index_add", "scatter_add")
_TURNING = ("t", "get", "movedim", "swapaxes", "transpose", "permute", "unsqueeze", "getitem")
_MOST_READ = 1 << 14  # values of a constant that count in a signature
_checksums = WeakIdKeyDictionary()  # of constants, each with its version


class Doubt(NamedTuple):
    """Why the losses of pieces may not add up to that of the batch. Every field is JSON.

    One that is `certain` holds even if a few rows agree, since other data may not.
    """

    text: str  # it follows "The loss"
    certain: bool = False
    inside: bool = False  # it lies in the model's forward
    failed: bool = False  # the piece has no loss
    form: int = 0  # a digest of the loss's calls, and of which constants are zero


class _Kind(Enum):
    ROWS = auto()  # dimension 0 runs over the samples, and no entry depends on two
    POOLED = auto()  # a number that reduces over the samples


class _Trait(NamedTuple):
    kind: _Kind
    signature: int = 0  # of the calls and the constants that have led here
    doubt: Doubt | None = None
    form: int = 0
    turned: bool = False  # the samples may lie on another dimension than 0


class RowTracker:
    """Follows what a piece's outputs and targets flow into. `is_sum` tells sums from means."""

    def __init__(self, rows: int, is_sum: Callable[[Any], bool]) -> None:
        self._rows, self._is_sum, self._traits = rows, is_sum, WeakIdKeyDictionary()
        self._sizes = {rows}

    def add(self, tensor: Tensor, dim: int | None, is_pooled: bool = False) -> None:
        """Starts from a tensor with its samples along `dim`."""
        if is_pooled or dim is not None:
            doubt = Doubt("takes an output whose samples are not on dimension 0") if dim else None
            self._traits[tensor] = _Trait(
                _Kind.POOLED if is_pooled else _Kind.ROWS, 0, doubt, 0, bool(dim)
            )

    def of(self, loss: Tensor) -> tuple[int, Doubt | None]:
        """The signature of what has computed the loss, and the doubt about that if any."""
        trait = self._traits.get(loss, _Trait(_Kind.POOLED))
        return trait.signature, trait.doubt and trait.doubt._replace(form=trait.form)

    def follow(self, name: str, func: Any, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        results = tensors_in(args[0] if name == "setitem" else result)
        leaves = flatten((args, kwargs))[0] if results else []
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not (traits := [self._traits[x] for x in tensors if x in self._traits]):
            return
        self._sizes.update(n for x in tensors if x.dim() for n in (x.numel(), len(x)))
        doubts = [trait.doubt for trait in traits]
        doubts.append(own := self._doubt(name, func, args, kwargs, tensors, results[0]))
        rowwise = [trait for trait in traits if trait.kind is _Kind.ROWS]
        turned = any(trait.turned for trait in rowwise)
        if rowwise[1:] and (own or turned) and not _pairs_by_row(name, tensors):
            # Whether two samples meet may depend on their labels, which a few rows do not show.
            doubts.append(Doubt(f"lets samples meet in {name}", True))
        turned = turned or bool(own and name in _TURNING and not tensors[1:])
        doubt = max(filter(None, doubts), key=lambda doubt: doubt.certain, default=None)
        counts = name not in (*_RESHAPING, "getitem") and not name.startswith("new_")
        counts = counts and not (name == "div" and self._is_sum(args[0]))  # by a count of samples
        constants = [self._constant(x) for x in leaves if counts] if name != "to" else []
        signature = zlib.crc32(repr((name, [t.signature for t in traits], constants)).encode())
        zeros = [value in ("0", "0 0") for value in constants]
        form = zlib.crc32(repr((name, [trait.form for trait in traits], zeros)).encode())
        pools = not (results[0].dim() or (self._rows == 1 and name == "squeeze"))
        kind = _Kind.POOLED if pools or all(t.kind is _Kind.POOLED for t in traits) else _Kind.ROWS
        for tensor in results:
            self._traits[tensor] = _Trait(kind, signature, doubt, form, turned)

    def _constant(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return None if value in self._traits or value.requires_grad else _checksum(value)
        if isinstance(value, (int, float)):
            return f"{value:.6g}"
        return value if isinstance(value, str) else None

    def _doubt(
        self,
        name: str,
        func: Any,
        args: Sequence[Any],
        kwargs: Any,
        given: list[Tensor],
        result: Any,
    ) -> Doubt | None:
        kinds = {x: self._traits[x].kind for x in given if x in self._traits}
        rowwise = [x for x, kind in kinds.items() if kind is _Kind.ROWS]
        if name.startswith("new_") or (name.endswith("_like") and rowwise):
            return None
        if name == "grad":
            return Doubt("takes a gradient")
        by_size = (
            name in ("mul", "div") and type(args[-1]) in (int, float) and args[-1] in self._sizes
        )
        if by_size and not (name == "div" and self._is_sum(args[0])):
            return Doubt("may depend on the number of samples")
        if len(rowwise) < len(kinds) and name not in ("to", "type_as"):
            if rowwise or result.numel() > 1:
                return Doubt("goes on with a value that is already reduced over samples", True)
            return None
        unknown = Doubt(f"calls {name}, which may combine samples")
        if not rowwise or name in ("to", "type_as"):
            return None
        first = rowwise[0]
        if name in _ALONG and not (name in ("max", "min") and given[1:]):
            place, usual = _ALONG[name]
            named = arguments_of(func, args, kwargs)
            dims = named.get("dim", named.get("dims", args[place] if args[place:] else usual))
            rank = max(1, result.dim() if name in ("stack", "unsqueeze") else first.dim())
            dims = dims if isinstance(dims, (tuple, list)) else [dims or 0]
            if all(isinstance(dim, int) and dim % rank for dim in dims):
                return None
            if name in _ARRANGING:
                return unknown if result.dim() else None
            pools = not result.dim() and name not in ("unbind", "select")
            return None if pools else Doubt(f"applies {name} across the samples", True)
        if name == "getitem":
            index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            if isinstance(index, Tensor):
                is_mask = index.dtype == torch.bool and index in kinds
                return None if is_mask else unknown._replace(certain=index in kinds)
            if index == slice(None) or (index is ... and first.dim() > 1):
                return None
            is_place = isinstance(index, (int, slice))
            return Doubt("picks samples by their place", True) if is_place else unknown
        if name in ("transpose", "permute"):
            dims = flatten(args[1:])[0]
            moves = 0 in [d % first.dim() for d in dims] if name == "transpose" else dims[:1] != [0]
            return unknown if moves or not dims else None
        if name in _RESHAPING:
            keeps = result.dim() and (len(result) == len(first) or not len(result) % self._rows)
            return None if keeps else unknown._replace(certain=bool(result.dim()))
        if name in _LAYERS:
            return None if len(rowwise) == 1 and first is args[0] and result.dim() else unknown
        if "cross_entropy" in name or (name.endswith("_loss") and name != "ctc_loss"):
            is_foreign = (
                isinstance(target := (*args, None, None)[1], Tensor) and target not in kinds
            )
            differ = (
                "cross" not in name and "nll" not in name and len({x.dim() for x in rowwise}) > 1
            )
            return unknown if is_foreign or differ else None
        if name in _ELEMENTWISE or name in ("max", "min") or _is_pointwise(name):
            is_aligned = len({x.shape[:1] for x in rowwise}) == len({x.dim() for x in rowwise}) == 1
            foreign = [x for x in given if x not in kinds and x.dim() >= max(1, first.dim())]
            return None if is_aligned and all(len(x) == 1 for x in foreign) else unknown
        is_turned = name in (*_TURNING, "ctc_loss")
        keeps = result.shape[:1] == first.shape[:1] and name not in _COUNTING
        return unknown._replace(certain=not (keeps or is_turned))


def _pairs_by_row(name: str, operands: Sequence[Tensor]) -> bool:
    """Whether a call pairs the rows of its operands in one way, whatever their values are."""
    if name in ("bmm", "matmul"):
        return all(tensor.dim() > 2 for tensor in operands)
    return name in ("getitem", *_ARRANGING) or "cross_entropy" in name or name.endswith("_loss")


def _checksum(constant: Tensor) -> str | None:
    """It is the same for tensors of one value, whatever their sizes are."""
    if constant.is_sparse or constant.is_meta or constant.is_complex() or not constant.numel():
        return None
    version = 0 if constant.is_inference() else constant._version
    if _checksums.get(constant, [None])[0] != version:  # reading it would hold up a GPU
        values = constant.flatten()[:: 1 + constant.numel() // _MOST_READ].double()
        weights = torch.arange(len(values), device=values.device).mul(0.618).frac().add(0.5)
        sums = values.abs().mean(), (values.square() * weights).sum() / weights.double().sum()
        _checksums[constant] = version, " ".join(f"{x:.6g}" for x in torch.stack(sums).tolist())
    return str(_checksums[constant][1])


@functools.cache
def _is_pointwise(name: str) -> bool:
    if (packet := getattr(torch.ops.aten, name, None)) is None or not callable(packet):
        return False
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)
