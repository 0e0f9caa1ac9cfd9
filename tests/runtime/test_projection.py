"""The split check sees every gradient, and never holds those of the whole model."""

import weakref

import pytest
import torch

from loftnn.runtime.projection import Projection


@pytest.mark.parametrize("hooked", [False, True])
def test_each_gradient_of_each_piece_is_freed_before_the_next_and_all_count(hooked):
    made, alive = [], []

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            alive.append(sum(reference() is not None for reference in made))
            made.append(weakref.ref(own := (gradient * x).sum(0)))
            return gradient * weight, own

    def projected(pieces):
        torch.manual_seed(0)
        weights = {torch.randn(5, requires_grad=True): f"layer {n}" for n in range(6)}
        if hooked:
            next(iter(weights)).register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        projection, root = Projection(weights, 1.0, sums := {}), 0
        for x in torch.randn(6, 5).chunk(pieces):
            for weight in weights:
                x = Scale.apply(x, weight)
            root = root + x.sum()
        if pieces > 1:
            projection.follow_uses(root)
        root.backward()
        assert all(weight.grad is None for weight in weights) and len(sums) == len(weights)
        return sums

    whole = projected(1)
    torch.testing.assert_close(projected(3), whole)
    assert len(alive) == 24 and max(alive) <= hooked
