"""The gradients of a rank's stages: when each is whole, and so can be summed over the replicas."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import Tensor

from loftnn.comm.call import Call
from loftnn.comm.reducer import Reduction, Replicas
from loftnn.graph.deferred import DeferredGradients
from loftnn.runtime.programs import Program


class Gradients:
    """Runs around the backward passes of one batch, and starts each sum as early as it can.

    `replicas` are those to sum over, if any. A parameter that several stages here use gets its
    gradient from each apart, so that the order in which they take turns changes no bit.
    """

    def __init__(
        self,
        call: Call,
        program: Program,
        trainable: Mapping[str, Tensor],
        replicas: Replicas | None,
    ) -> None:
        self.deferred = defaultdict[int, DeferredGradients](DeferredGradients)  # by stage
        self._own = defaultdict[int, list[Tensor]](list)  # what only that stage adds to
        self._apart = defaultdict[int, dict[Tensor, Tensor | None]](dict)
        tied = {name for names in program.ties.values() for name in names}
        late = []  # whole only once all stages are done
        for name in dict.fromkeys((*trainable, *sorted(tied))):
            parameter, users = trainable.get(name, program.state[name]), program.users(name)
            for stage in users[1:] if parameter.requires_grad else ():
                self._apart[stage][parameter] = None
            if name in trainable and (name in tied or len(users) > 1):
                late.append(parameter)
            elif name in trainable:
                self._own[users[0] if users else max(program.code)].append(parameter)
        early = [p for stage in sorted(self._own, reverse=True) for p in self._own[stage]]
        self._reduction = Reduction(call, replicas, early + late) if replicas else None

    @contextlib.contextmanager
    def backward(self, stage: int, is_last: bool) -> Iterator[None]:
        """Surrounds a backward pass. `is_last` tells that the stage adds nothing after it."""
        own = self._own[stage] if is_last else []
        with self._of(stage), contextlib.ExitStack() as hooks:
            for parameter in own if self._reduction else ():
                hooks.callback(parameter.register_post_accumulate_grad_hook(self._ready).remove)
            yield
        for parameter in own:
            self._ready(parameter)

    def run_deferred(self, stage: int) -> None:
        """Computes the weight gradients that the stage's backward passes have left."""
        deferred, own = self.deferred[stage], set(self._own[stage])
        for parameter in own.difference(deferred.weights()):
            self._ready(parameter)
        with self._of(stage):
            deferred.run(lambda weight: self._ready(weight) if weight in own else None)

    def join(self) -> None:
        """Adds up what the stages have kept apart. Call it once they are all done."""
        for stage in sorted(self._apart):
            for parameter, part in self._apart.pop(stage).items():
                if (total := parameter.grad) is None:
                    parameter.grad = part
                elif part is not None:
                    parameter.grad = part.add_(total) if total.is_sparse else total.add_(part)

    def reduce(self) -> None:
        """Waits for the sums over the replicas."""
        assert self._reduction is not None
        self._reduction.finish()

    def _ready(self, parameter: Tensor) -> None:
        if self._reduction:
            self._reduction.ready(parameter)

    @contextlib.contextmanager
    def _of(self, stage: int) -> Iterator[None]:
        """Makes `.grad` of the shared parameters that stage's own."""
        apart = self._apart[stage]

        def exchange() -> None:
            for parameter in apart:
                apart[parameter], parameter.grad = parameter.grad, apart[parameter]

        exchange()
        try:
            yield
        finally:
            exchange()
