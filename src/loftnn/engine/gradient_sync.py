"""Summing the gradients of whole replicas during a backward pass that the script runs itself."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loftnn.comm.buffers import merge_buffers, offer_buffers
from loftnn.comm.call import Call
from loftnn.comm.reducer import Reduction, Replicas
from loftnn.engine.progress import Progress
from loftnn.engine.replica_sync import ReplicaSync
from loftnn.errors import InputError, LoftError
from loftnn.graph import randomness
from loftnn.measure.links import network_for
from loftnn.plan import checked_all_reduce, checked_compression
from loftnn.runtime.backward import after_this_backward, weakly
from loftnn.runtime.ownership import whole_on
from loftnn.runtime.transaction import BufferWatch
from loftnn.state.distributed_model import DistributedModel
from loftnn.trees import map_tensors, tensors_in

_joining = contextvars.ContextVar("joining", default=False)


class GradientSync:
    """Puts a replica on every rank, and weighs each one's gradients by its samples."""

    def __init__(self, model: DistributedModel, all_reduce: str, compression: str | None) -> None:
        job, state = model.job, model.state
        self._model, self._job, self._state = model, job, state
        size = sum(weight.nbytes for weight in state.weights())
        invariants = {"all_reduce": str(all_reduce), "compression": str(compression)}
        with job.call("replicating the model", invariants) as call:
            checked_all_reduce(all_reduce, checked_compression(compression))
            network = network_for(call, all_reduce != "backend")
            ranks = call.ranks
            route = network.route(ranks, size, all_reduce)
            call.exchange()
        job.transport.slow_peers = network.slow_peers(job.rank)
        model.place(whole_on(model.holders, ranks))
        quicker = job.sums_on_nccl or network.suits_backend(ranks, size)
        quicker = quicker and not job.is_secured
        self._may_leave_backend, group = all_reduce == "auto", None
        if all_reduce == "backend" or (
            all_reduce == "auto" and quicker and not compression and len(ranks) > 1
        ):
            group = job.backend_group([job.global_ranks])
        self._replicas = Replicas(ranks, route, compression, group=group)
        self._replica_sync, self._progress = ReplicaSync(state), Progress(model.seed)
        self._sync_wanted = False
        self._hooks: dict[str, Any] = {}
        self._invariants: dict[str, Any] = {}  # of the last sum, if it went well
        self._sums = 0
        self._parameters = model.named_parameters()
        self._watch = BufferWatch(state, state.buffers)
        self._open_call = contextlib.ExitStack()
        self._reduction: Reduction | None = None
        # Samples: of the last forward pass; of those that backward has reached; of those that have
        # given a parameter a gradient since the last sum; and of all ranks in that sum.
        self._last_rows = self._reached_rows = self._rows = self._expected_rows = 0

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], sync: bool) -> Any:
        """Runs the model. With `sync`, the backward pass from its outputs ends with a sum."""
        job, module = self._job, self._state.given
        self._end_failed_sum()
        if job.device.type != "cpu":
            args, kwargs = map_tensors(lambda x: x.to(job.device), (args, kwargs))
        self._progress = self._progress.after_batch(module.training)
        with randomness.protected(job.device):
            randomness.reseed(self._progress.next_seed(module.training, job.rank), job.device)
            outputs = module(*args, **kwargs)
        if torch.is_grad_enabled() and len(self._replicas.ranks) > 1:
            self._sync_wanted = sync
            self._expect_backward((args, kwargs), outputs)
        return outputs

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """After the block, serves the other ranks' sums until all are done, and catches up."""
        if _joining.get():
            raise InputError(
                "A rank that is done can serve only one wrapper. Put both models into one module, "
                "and wrap that."
            )
        self._replica_sync.joining, token = True, _joining.set(True)
        try:
            yield
        finally:
            self._replica_sync.joining = False
            _joining.reset(token)
        self._end_failed_sum()
        if self._rows:
            self._rows = 0
            with self._job.call("a backward pass"):
                raise InputError(
                    "join() ends with gradients from no_sync() that were never summed. Run the "
                    "last batch outside no_sync()."
                )
        gradients, missed = {p: p.grad for p in self._parameters.values()}, 0
        while True:
            for parameter in gradients:  # its gradients are in earlier sums
                parameter.grad = None
            if not self._finish(*self._begin(0, training=False), 0):
                break
            missed += 1
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        with self._job.call("the end of join") as call:
            counts = call.exchange(missed)
            if behind := [rank for rank, count in enumerate(counts) if count]:
                self._replica_sync.copy_to_lagging(call, counts.index(0), behind)
            self._progress = replace(self._progress, steps=max(call.exchange(self._progress.steps)))

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._replica_sync.close()

    def _expect_backward(self, inputs: Any, outputs: Any) -> None:
        self._reached_rows = 0
        if self._rows and all(parameter.grad is None for parameter in self._parameters.values()):
            self._rows = 0  # zero_grad has dropped what no_sync() gathered
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and name not in self._hooks:
                hook = weakly(self._gradient_ready)
                self._hooks[name] = parameter.register_post_accumulate_grad_hook(hook)
        sized = (len(x) for x in tensors_in(inputs) if x.dim())
        self._last_rows = next(sized, 1)
        reached = functools.partial(weakly(self._count_reached), [self._last_rows])

        for output in tensors_in(outputs):
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(reached)

    def _count_reached(self, uncounted: list[int], _: Any) -> None:
        """Counts a forward pass's samples once, and only if a backward pass follows it."""
        if uncounted:
            self._reached_rows += uncounted.pop()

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
        """Opens the call of one sum, which stays open until `_finish`."""
        before, self._invariants = self._invariants, {}  # first, since opening the call can fail
        if self._may_leave_backend and self._sums and not before:  # the last sum failed
            failed = self._replicas
            self._replicas = Replicas(failed.ranks, failed.route, failed.codec)
            self._replicas.residuals = failed.residuals
        self._sums += 1
        trainable = {n: p for n, p in reversed(self._parameters.items()) if p.requires_grad}
        invariants = {
            "whether an earlier backward pass failed": [self._replicas.group is None],
            "which parameters train": [randomness.seed_from(*trainable)],
            "the state that load_state_dict gave them": [self._model.loaded],
        }
        rates = self._replica_sync.learning_rates() if training else []
        own = [rows, training, self._expected_rows, rates]
        remedy = "Make such a change on every rank alike."
        with contextlib.ExitStack() as stack:
            opening = self._job.transport.call("a backward pass", invariants, remedy, own)
            call = stack.enter_context(opening)
            self._replicas.check()  # before a rank adds to a sum that this one has left open
            # The last total is a good guess, and spares waiting for the other ranks. But a backend
            # aborts if they sum different parameters, so a change is compared first.
            if invariants != before or not self._expected_rows:
                total = sum(found[0] for found in call.piggybacked)
                self._expected_rows = self._expected_rows or total or 1
            if self._replicas.codec == "sparse":  # a correction would scale the residuals too
                self._expected_rows = sum(found[0] for found in call.piggybacked) or 1
            self._invariants = invariants
            scale = rows / self._expected_rows
            self._reduction = Reduction(call, self._replicas, list(trainable.values()), scale)
            self._open_call = stack.pop_all()
        return call, self._reduction

    def _finish(self, call: Call, reduction: Reduction, rows: int) -> bool:
        """Ends the sum, and tells whether any rank still trains."""
        state, self._reduction, self._rows = self._state, None, 0
        invariants, self._invariants = self._invariants, {}
        with self._open_call, self._replicas.forgetting_on_error():
            changed, ranks = self._watch.changed(), call.ranks
            if state.buffers:
                offer_buffers(call, ranks, changed, rows)
            reduction.finish()
            if state.buffers:
                self._watch.write(merge_buffers(call, ranks, changed, rows, self._watch.before))
                self._watch = BufferWatch(state, state.buffers)
            counts, training, guesses, rates = zip(*call.piggybacked, strict=True)
            if len(distinct := set(map(tuple, filter(None, rates)))) > 1:
                raise InputError(
                    f"Since join(), the ranks have different learning rates: {sorted(distinct)}. "
                    "Step the scheduler outside join(), or compute the rate from a shared count."
                )
            if len(set(guesses)) > 1 and self._replicas.codec != "sparse":
                self._expected_rows = 0
                raise LoftError(
                    "An earlier backward pass ended on some ranks only. Repeat this one."
                )
        self._model.loaded, self._invariants = None, invariants
        if (total := sum(counts)) and total != self._expected_rows:
            for parameter in self._parameters.values():
                if parameter.requires_grad and parameter.grad is not None:
                    parameter.grad.mul_(self._expected_rows / total)
            self._expected_rows = total
        return any(training)

    def _end_failed_sum(self) -> None:
        if self._reduction is not None:
            self._reduction, self._rows, self._invariants = None, 0, {}
            with (
                contextlib.suppress(LoftError),
                self._open_call,
                self._replicas.forgetting_on_error(),
            ):
                rank = self._job.process.rank
                raise LoftError(f"The backward pass on rank {rank} did not finish.")
