"""`DataParallel`: a replica on each rank, with forward and backward left to the caller."""

import contextlib
import contextvars
import functools
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.accelerator import DeviceLike
from loftnn.api.context import ParallelContext
from loftnn.api.wrapper import Wrapper
from loftnn.comm.buffers import merge_buffers, offer_buffers
from loftnn.comm.call import Call
from loftnn.comm.job import Part
from loftnn.comm.reducer import Reduction, Replicas
from loftnn.configuration import ProcessConfiguration, checked_process
from loftnn.engine.replica_sync import Optimizers
from loftnn.engine.session import Session, positive_norm
from loftnn.errors import InputError, LoftError
from loftnn.graph import randomness
from loftnn.measure.links import network_for
from loftnn.plan import checked_all_reduce, checked_compression
from loftnn.runtime.backward import after_this_backward
from loftnn.runtime.transaction import BufferWatch, clip, squared_norm
from loftnn.state.placement import whole_on
from loftnn.trees import flatten, map_leaves
from loftnn.types import Device

_joining = contextvars.ContextVar("joining", default=False)


class DataParallel(Wrapper):
    """Each rank passes its own data. `loss.backward()` leaves in `.grad` the mean over the ranks,
    which count by their samples: dimension 0 of the first tensor that forward got."""

    def __init__(
        self,
        model: nn.Module,
        process_config: ProcessConfiguration | ParallelContext | None = None,
        device: DeviceLike = Device.cpu,
        *,
        all_reduce: str = "auto",
        compression: str | None = None,
    ) -> None:
        axis = process_config.data if isinstance(process_config, ParallelContext) else None
        given: Any = getattr(process_config, "process", process_config)
        process = checked_process(given)
        session = Session(model, process, device, part=Part(axis.ranks) if axis else None)
        invariants = {"all_reduce": str(all_reduce), "compression": str(compression)}
        with (
            session.starting(),
            session.call(
                "replicating the model", invariants, "Pass the same on every rank."
            ) as call,
        ):
            super().__init__(session)
            checked_all_reduce(all_reduce, checked_compression(compression))
            ranks, size = session.transport.ranks, sum(p.nbytes for p in model.parameters())
            network = network_for(call, [ranks], all_reduce)
            route = network.route(ranks, size, all_reduce)
            session.place(call, whole_on(session.holders, ranks))
        quicker = process.backend == "nccl" or network.suits_backend(ranks, size)
        self._may_leave_backend, group = all_reduce == "auto", None
        if all_reduce == "backend" or (
            all_reduce == "auto" and quicker and not compression and len(ranks) > 1
        ):
            group = session.job.backend_group([session.transport.global_ranks])
        self._replicas = Replicas(route, compression, group=group)
        self._optimizers = Optimizers(session)
        self.require_backward_grad_sync = True
        self._sync_wanted = False
        self._forwards = {True: 0, False: 0}
        self._hooks: dict[str, Any] = {}
        self._claims: dict[str, Any] = {}  # of the last sum, if it went well
        self._sums = 0
        self._named = list(session.named_parameters())
        self._watch = BufferWatch(session.state, session.state.buffers)
        self._open_call = contextlib.ExitStack()
        self._reduction: Reduction | None = None
        # Samples: of the last forward pass; of those that backward has reached; of those that have
        # given a parameter a gradient since the last sum; and of all ranks in that sum.
        self._last_rows = self._reached_rows = self._rows = self._expected_rows = 0

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forward passes in here stay local until the next one outside."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Every rank enters this, and may take any number of steps inside.

        A rank that is done serves the others' sums. At the end it gets their weights and
        optimizer state.
        """
        if _joining.get():
            raise InputError(
                "A rank that is done can serve only one wrapper. Put both models into one module, "
                "and wrap that."
            )
        self._optimizers.watching, token = True, _joining.set(True)
        try:
            yield
        finally:
            self._optimizers.watching = False
            _joining.reset(token)
        self._end_failed_sum()
        if self._rows:
            self._rows = 0
            with self._session.call("a backward pass"):
                raise InputError(
                    "join() ends with gradients from no_sync() that were never summed. Run the "
                    "last batch outside no_sync()."
                )
        parameters, missed = [parameter for _, parameter in self._named], 0
        gradients = [parameter.grad for parameter in parameters]
        while True:
            for parameter in parameters:  # its gradients are in earlier sums
                parameter.grad = None
            if not self._finish(*self._begin(0, training=False), 0):
                break
            missed += 1
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        with self._session.call("the end of join") as call:
            counts = call.exchange(missed)
            if behind := [rank for rank, count in enumerate(counts) if count]:
                self._optimizers.level_with(call, counts.index(0), behind)
            self._forwards[True] = max(call.exchange(self._forwards[True]))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        session, device = self._session, self._session.device
        self._end_failed_sum()
        if device.type != "cpu":
            args, kwargs = map_leaves(
                lambda x: x.to(device) if isinstance(x, Tensor) else x, (args, kwargs)
            )
        training = self.module.training
        self._forwards[training] += 1
        with randomness.protected(device):
            seed = randomness.seed_from(
                session.seed, training, self._forwards[training], session.rank
            )
            randomness.reseed(seed, device)
            outputs = self.module(*args, **kwargs)
        if torch.is_grad_enabled() and session.world_size > 1:
            self._expect_backward((*args, *kwargs.values()), outputs)
        return outputs

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips, and returns the norm. Every replica has the whole gradient, so none is asked."""
        parameters = [parameter for _, parameter in self._named]
        norm = math.sqrt(squared_norm(parameters))
        clip(parameters, norm, positive_norm(max_norm, "max_norm"))
        return torch.tensor(norm, dtype=torch.float64, device=self._session.device)

    def cleanup(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._optimizers.close()
        super().cleanup()

    def _expect_backward(self, inputs: Any, outputs: Any) -> None:
        self._reached_rows = 0
        if self._rows and all(parameter.grad is None for _, parameter in self._named):
            self._rows = 0  # zero_grad has dropped what no_sync() gathered
        self._sync_wanted = self.require_backward_grad_sync
        for name, parameter in self._named:
            if parameter.requires_grad and name not in self._hooks:
                hook = functools.partial(_on_gradient, weakref.ref(self))
                self._hooks[name] = parameter.register_post_accumulate_grad_hook(hook)
        sized = (len(x) for x in _tensors_in(inputs) if x.dim())
        uncounted = [rows := next(sized, 1)]
        self._last_rows, reference = rows, weakref.ref(self)

        def reached(_: Any) -> None:  # a forward pass that no backward follows must not count
            if uncounted and (alive := reference()) is not None:
                alive._reached_rows += uncounted.pop()

        for output in _tensors_in([outputs]):
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(reached)

    def _gradient_ready(self, parameter: Tensor) -> None:
        self._rows, self._reached_rows = self._rows + self._reached_rows, 0
        if not self._sync_wanted:
            return
        if self._reduction is None:
            rows, self._rows = self._rows or self._last_rows, 0  # spent, even if the sum fails
            after_this_backward(functools.partial(self._finish, *self._begin(rows), rows))
        assert self._reduction is not None
        self._reduction.ready(parameter)

    def _begin(self, rows: int, training: bool = True) -> tuple[Call, Reduction]:
        session = self._session
        before, self._claims = self._claims, {}  # first, since even entering the call can fail
        if self._may_leave_backend and self._sums and not before:  # the last sum failed
            self._replicas = Replicas(self._replicas.route, self._replicas.codec)
        self._sums += 1
        trainable = {name: p for name, p in reversed(self._named) if p.requires_grad}
        invariants = {
            "whether an earlier backward pass failed": [self._replicas.group is None],
            "which parameters train": [randomness.seed_from(*trainable)],
            "the state that load_state_dict gave them": [session.loaded],
        }
        remedy = "Make such a change on every rank alike."
        with contextlib.ExitStack() as stack:
            call = stack.enter_context(
                session.transport.call(
                    "a backward pass",
                    invariants,
                    remedy,
                    [
                        rows,
                        training,
                        self._expected_rows,
                        self._optimizers.rates() if training else [],
                    ],
                )
            )
            self._replicas.check()  # before a rank adds to a sum that this one has left open
            # The last total is a good guess, and spares waiting for the other ranks. But a backend
            # aborts if they sum different parameters, so a change is compared first.
            if invariants != before or not self._expected_rows:
                total = sum(offer[0] for offer in call.offers)
                self._expected_rows = self._expected_rows or total or 1
            self._claims = invariants
            scale = rows / self._expected_rows
            self._reduction = Reduction(call, self._replicas, list(trainable.values()), scale)
            self._open_call = stack.pop_all()
        return call, self._reduction

    def _finish(self, call: Call, reduction: Reduction, rows: int) -> bool:
        """Whether any rank still trains."""
        session, self._reduction, self._rows = self._session, None, 0
        invariants, self._claims = self._claims, {}
        with self._open_call, self._replicas.forgetting_on_error():
            changed, ranks = self._watch.changed(), session.transport.ranks
            if session.state.buffers:
                offer_buffers(call, ranks, changed, rows)
            reduction.finish()
            if session.state.buffers:
                self._watch.write(merge_buffers(call, ranks, changed, rows, self._watch.before))
                self._watch = BufferWatch(session.state, session.state.buffers)
            counts, training, guesses, rates = zip(*call.offers, strict=True)
            if len(distinct := set(map(tuple, filter(None, rates)))) > 1:
                raise InputError(
                    f"Since join(), the ranks have different learning rates: {sorted(distinct)}. "
                    "Step the scheduler outside join(), or compute the rate from a shared count."
                )
            if len(set(guesses)) > 1:
                self._expected_rows = 0
                raise LoftError(
                    "An earlier backward pass ended on some ranks only. Repeat this one."
                )
        session.loaded, self._claims = None, invariants
        if (total := sum(counts)) and total != self._expected_rows:
            for _, parameter in self._named:
                if parameter.requires_grad and parameter.grad is not None:
                    parameter.grad.mul_(self._expected_rows / total)
            self._expected_rows = total
        return any(training)

    def _end_failed_sum(self) -> None:
        if self._reduction is not None:
            self._reduction, self._rows, self._claims = None, 0, {}
            with (
                contextlib.suppress(LoftError),
                self._open_call,
                self._replicas.forgetting_on_error(),
            ):
                rank = self._session.transport.global_ranks[self._session.rank]
                raise LoftError(f"The backward pass on rank {rank} did not finish.")


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        leaves = [value] if isinstance(value, Tensor) else flatten(value)[0]
        yield from (leaf for leaf in leaves if isinstance(leaf, Tensor))


def _on_gradient(wrapper: "weakref.ref[DataParallel]", parameter: Tensor) -> None:
    if (alive := wrapper()) is not None:
        alive._gradient_ready(parameter)
