"""Small models that do what a captured graph could get wrong."""

import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Three(nn.Module):
    """Three layers, around which `body(self, x)` does something."""

    def __init__(self, body, middle=None):
        super().__init__()
        self.body, self.a = body, nn.Linear(6, 6)
        self.b, self.c = middle or nn.Linear(6, 6), nn.Linear(6, 10)
        self.double()

    def forward(self, x):
        return self.body(self, x)


def plain(model, x):
    return model.c(model.b(model.a(x)))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient


reverse = Reverse.apply


class Body(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.inner, self.other, self.calls = body, nn.Linear(6, 6), nn.Tanh(), 0
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        return self.body(self, self.other(self.inner(x)))


def counts(module, x):
    module.calls += 1
    return x * module.calls


def reassigns(module, x):
    module.seen = module.seen + 1
    return x * module.seen


def hooks_a_tensor(module, x):
    x.register_hook(lambda gradient: gradient * 3)
    return x + 1


def with_hook(register, hook):
    layer = nn.Linear(6, 6)
    getattr(layer, register)(hook)
    return layer


def defines_a_function(module, x):
    class Negated(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    return Negated.apply(x)


def infers(module, x):
    with torch.inference_mode():
        shift = x * 2
    return x + shift.clone()


WHOLE = {
    "a function defined in forward": lambda: Body(defines_a_function),
    "inference mode": lambda: Body(infers),
    "a data-dependent branch": lambda: Body(lambda m, x: x * 2 if x.sum() > 0 else x * 3),
    "Python state": lambda: Body(counts),
    "a reassigned buffer": lambda: Body(reassigns),
    "Python randomness": lambda: Body(lambda m, x: x * random.random()),
    "a tensor hook": lambda: Body(hooks_a_tensor),
    "a loop over rows": lambda: Body(lambda m, x: torch.stack([x[n] for n in range(x.size(0))])),
    "NumPy": lambda: Body(lambda m, x: x + torch.from_numpy(x.detach().numpy())),
    "a forward hook": lambda: with_hook("register_forward_hook", lambda m, i, out: out * 2),
    "a pre-hook": lambda: with_hook("register_forward_pre_hook", lambda m, i: (i[0].flip(1),)),
    "a backward hook": lambda: with_hook("register_full_backward_hook", lambda m, i, o: (-i[0],)),
}


def writes_through_a_view(model, x):
    h = model.a(x)
    view = h[:, :3]
    y = model.b(h * 1)
    view.mul_(2)
    return model.c(y + h)


def writes_between_two_readers(model, x):
    h = model.a(x)
    y = model.b(h * 1)
    h[:, :3] *= 2
    return model.c(y) + h.sum(1, keepdim=True)


def writes_to_its_input(model, x):
    y = model.a(x * 1)
    x += 1
    return model.c(model.b(y)) + x[:, :1]


def without_gradient(model, x):
    with torch.no_grad():
        frozen = model.b(model.a(x))
    return model.c(frozen + x)


def in_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        h = model.b(model.a(x.float()))
    return model.c(h.float())


BODIES = {
    "a custom function": lambda m, x: m.c(Reverse.apply(m.b(m.a(x)), 2.0)),
    "an alias of apply": lambda m, x: m.c(reverse(m.b(m.a(x)), 2.0)),
    "setup_context": lambda m, x: m.c(Rounded.apply(m.b(m.a(x)) * 9)),
    "len": lambda m, x: m.c(m.b(m.a(x)).view(len(x), -1)),
    "checkpoint": lambda m, x: m.c(checkpoint(m.b, m.a(x), use_reentrant=False)),
    "reentrant checkpoint": lambda m, x: m.c(checkpoint(m.b, m.a(x), use_reentrant=True)),
    "a layer called twice": lambda m, x: m.c(m.a(m.b(m.a(x)))),
    "a random mask used twice": lambda m, x: m.c(m.b(m.a(x) * (r := torch.rand(6))) * r),
    "a write through a view": writes_through_a_view,
    "a write between two readers": writes_between_two_readers,
    "a write to the input": writes_to_its_input,
    "no_grad": without_gradient,
    "autocast": in_autocast,
}
