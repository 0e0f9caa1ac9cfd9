"""Computing the gradients of weights: later than those of inputs, or straight into `.grad`."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

aten = torch.ops.aten
DEFERRABLE_OPS = {
    aten.linear.default,
    aten.addmm.default,
    aten.conv2d.default,
    aten.embedding.default,
}

_Use = tuple[Any, Tensor, Tensor]  # of a weight: how, the output's gradient, and the input
_Pending = dict[Tensor, list[_Use]]
_CONVOLUTION_DEFAULTS: list[Any] = [[1], [0], [1], 1]  # stride, padding, dilation, groups
_LEAST_ADDED_IN_PLACE = 1 << 17  # numbers; for a smaller matrix, autograd's own way is quicker
_had_hooks = contextvars.ContextVar[dict[Tensor, bool]]("had_hooks")


def add_in_place(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """The `swap` that defers nothing. Large matrices and tables get their gradients added in place.

    Autograd would make a new tensor for each microbatch, and add that in a pass of its own.
    """
    return _swap(None, operation, args, kwargs)


def choosing_once(swap: Callable[..., Any]) -> Callable[..., Any]:
    """A `swap` for both passes of one checkpoint, which treats each weight alike in them.

    The second runs during backward, when a weight may have a hook that it lacked in the first.
    Backward would then get the tensors that another operation has saved.
    """
    had_hooks: dict[Tensor, bool] = {}

    def same(operation: Any, *args: Any, **kwargs: Any) -> Any:
        token = _had_hooks.set(had_hooks)
        try:
            return swap(operation, *args, **kwargs)
        finally:
            _had_hooks.reset(token)

    return same


def _swap(pending: _Pending | None, operation: Any, args: Any, kwargs: Any) -> Any:
    if operation is aten.embedding.default:
        weight, indices, *options = args
        # It must be neither scaled nor sparse, and on a GPU the sums would come in any order.
        if kwargs or any(options[1:]) or not (weight.is_cpu and _is_ours(weight)):
            return operation(*args, **kwargs)
        return _Lookup.apply(weight, indices, options[0] if options else -1)
    transposed = operation is aten.addmm.default
    padded: list[Any] = [*args, None]
    bias, x, weight = padded[:3] if transposed else [padded[2], *padded[:2]]
    convolution = operation is aten.conv2d.default
    if (
        kwargs
        or (pending is None and (convolution or weight.numel() < _LEAST_ADDED_IN_PLACE))
        or not (_is_ours(weight) and x.requires_grad and x.layout == torch.strided)
        or weight.dim() != (x.dim() if convolution else 2)
        or (bias is not None and bias.dim() != 1)
        or torch.is_autocast_enabled(x.device.type)
    ):
        return operation(*args, **kwargs)
    config: Any = transposed
    if convolution:
        given: list[Any] = [*args[3:], *_CONVOLUTION_DEFAULTS[len(args[3:]) :]]
        config = (*([*pair, *pair][:2] for pair in given[:3]), False, [0, 0], given[3])
    return _InputGrads.apply(x, weight, bias, config, pending, lambda: operation(*args))


class DeferredGradients:
    """Postpones the weight gradients of linear layers and convolutions until `run`.

    Pass `swap` to a stage's forward pass. Its backward pass then leaves here what those gradients
    need.
    """

    def __init__(self) -> None:
        self._pending: _Pending = {}

    def swap(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs one of `DEFERRABLE_OPS`, and defers its weight gradient where that is safe."""
        return _swap(self._pending, operation, args, kwargs)

    def weights(self) -> list[Tensor]:
        """The weights whose gradients are pending, once for each use."""
        return list(self._pending)

    @torch.no_grad()
    def run(self, done: Callable[[Tensor], None] = lambda _: None) -> None:
        """Adds the pending gradients to `.grad`, and calls `done` as it finishes each weight."""
        for weight in self.weights():
            uses = self._pending.pop(weight)
            for use in _joined(uses, weight):
                _add_gradient(weight, *use)
            done(weight)


def _is_ours(weight: Tensor) -> bool:
    """Whether the weight gets a gradient, and nothing waits to see it pass through autograd."""
    return (
        torch.is_grad_enabled()
        and isinstance(weight, nn.Parameter)  # else another stage may wait for its gradient
        and weight.requires_grad
        and weight.is_floating_point()
        # A sum over replicas may wait for it.
        and not _had_hooks.get({}).setdefault(weight, bool(weight._post_accumulate_grad_hooks))
    )


def _joined(uses: list[_Use], weight: Tensor) -> list[_Use]:
    """Concatenates a weight's small uses, which costs less than a pass over the weight for each."""
    config, gradient, x = uses[0]
    alike = all(use[0] == config and use[2].shape[1:] == x.shape[1:] for use in uses)
    passes = 4 if isinstance(config, tuple) else 0.5
    if (
        len(uses) == 1
        or x.dim() < 2
        or not alike
        or gradient.numel() + x.numel() > passes * weight.numel()
    ):
        return uses
    return [(config, torch.cat([use[1] for use in uses]), torch.cat([use[2] for use in uses]))]


def _add_gradient(weight: Tensor, config: Any, gradient: Tensor, x: Tensor) -> None:
    if weight.grad is not None and weight.grad.is_sparse:
        weight.grad = weight.grad.to_dense()
    if isinstance(config, tuple):
        mask = [False, True, False]
        result = aten.convolution_backward(gradient, x, weight, None, *config, mask)[1]
        if weight.grad is not None:
            weight.grad += result
        elif result.stride() == weight.stride():
            weight.grad = result
        else:
            weight.grad = torch.empty_like(weight).copy_(result)
        return
    left, right = (t.reshape(-1, t.shape[-1]) for t in (gradient, x))
    left, right = (right, left) if config else (left, right)
    if weight.grad is None:
        weight.grad = torch.mm(left.T, right, out=torch.empty_like(weight))
    else:
        weight.grad.addmm_(left.T, right)


class _Lookup(torch.autograd.Function):
    """An embedding whose backward adds its rows to the table's `.grad`, once there is one."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, indices: Tensor, padding: int) -> Any:
        ctx.save_for_backward(indices)
        ctx.weight, ctx.padding = weight, padding
        return aten.embedding(weight, indices).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (indices,), weight, padding = ctx.saved_tensors, ctx.weight, ctx.padding
        if weight.grad is None or weight.grad.is_sparse:
            table = aten.embedding_dense_backward(gradient, indices, len(weight), padding, False)
            return table, None, None
        counted = indices != padding
        weight.grad.index_add_(0, indices[counted], gradient[counted])
        return None, None, None


class _InputGrads(torch.autograd.Function):
    """An operation whose backward skips the weight's gradient, and appends it to `pending`.

    Without `pending`, it adds that gradient to `.grad` at once.
    `config` is a convolution's arguments, or else whether the matrix is stored as [in, out].
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, config: Any, pending: Any, compute: Any
    ) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.config, ctx.pending, ctx.weight = config, pending, weight
        return compute().detach()  # not a view, so that the model may write to it

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        if ctx.pending is None:
            _add_gradient(ctx.weight, ctx.config, gradient, x)
        else:  # a copy, since autograd may hand the same memory to a parameter as its .grad
            use = (ctx.config, gradient.clone(), x.detach())
            ctx.pending.setdefault(ctx.weight, []).append(use)
        if isinstance(ctx.config, tuple):
            mask = [True, False, False]
            for_x = aten.convolution_backward(gradient, x, weight, None, *ctx.config, mask)[0]
            for_bias = gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        else:
            for_x = gradient @ (weight.T if ctx.config else weight)
            flat = gradient.reshape(-1, gradient.shape[-1])
            for_bias = flat.sum(0) if ctx.needs_input_grad[2] else None
        return for_x, None, for_bias, None, None, None
