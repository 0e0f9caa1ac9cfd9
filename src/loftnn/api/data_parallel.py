"""`DataParallel`: a replica on each rank, with forward and backward left to the caller."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.api.session import Session
from loftnn.api.wrapper import Wrapper
from loftnn.comm.buffers import merge_buffers, offer_buffers
from loftnn.comm.reducer import Reduction, Replicas
from loftnn.comm.transport import Call
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import LoftError
from loftnn.graph import randomness
from loftnn.measure.links import network_for
from loftnn.plan import checked_compression
from loftnn.runtime.transaction import BufferWatch
from loftnn.trees import map_leaves
from loftnn.types import Device
from loftnn.worker_utils import DeviceLike


class DataParallel(Wrapper):
    """Each rank passes its own data. `loss.backward()` leaves the mean over ranks in `.grad`."""

    def __init__(
        self,
        model: nn.Module,
        process_config: ProcessConfiguration,
        device: DeviceLike = Device.cpu,
        *,
        compression: str | None = None,
    ) -> None:
        session = Session(model, process_config, device)
        claims, remedy = {"compression": str(compression)}, "Pass the same on every rank."
        with session.starting(), session.call("replicating the model", claims, remedy) as call:
            super().__init__(session)
            ranks, size = session.transport.ranks, sum(p.nbytes for p in model.parameters())
            route = network_for(call, [ranks]).route(ranks, size)
            self._replicas = Replicas(route, checked_compression(compression))
            session.place(call, dict.fromkeys(session.holders, session.transport.ranks))
        self.require_backward_grad_sync = True
        self._sync_wanted = False
        self._forwards = {True: 0, False: 0}
        self._hooks: dict[str, Any] = {}
        self._watch = BufferWatch(session.state, session.state.buffers)
        self._open_call = contextlib.ExitStack()
        self._reduction: Reduction | None = None

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forward passes in here stay local until the next one outside."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        session, device = self._session, self._session.device
        if self._reduction is not None:
            self._reduction = None
            self._replicas.forget()
            with contextlib.suppress(LoftError), self._open_call:
                raise LoftError(f"The backward pass on rank {session.rank} did not finish.")
        if torch.is_grad_enabled() and session.world_size > 1:
            self._sync_wanted = self.require_backward_grad_sync
            for name, parameter in session.named_parameters():
                if parameter.requires_grad and name not in self._hooks:
                    hook = functools.partial(_on_gradient, weakref.ref(self))
                    self._hooks[name] = parameter.register_post_accumulate_grad_hook(hook)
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
            return self.module(*args, **kwargs)

    def cleanup(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        super().cleanup()

    def _gradient_ready(self, parameter: Tensor) -> None:
        if not self._sync_wanted:
            return
        if self._reduction is None:
            session = self._session
            trainable = {name: p for name, p in session.named_parameters() if p.requires_grad}
            claims = {
                "which parameters train": [randomness.seed_from(*trainable)],
                "the state that load_state_dict gave them": [session.loaded],
            }
            remedy = "Make such a change on every rank alike."
            call = self._open_call.enter_context(
                session.transport.call("a backward pass", claims, remedy)
            )
            ranks = session.transport.ranks
            self._reduction = Reduction(
                call, self._replicas, list(trainable.values())[::-1], 1 / len(ranks)
            )
            # The only way to run code when backward ends. torch's own DDP and FSDP use it.
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(functools.partial(self._finish, call, self._reduction))
        self._reduction.ready(parameter)

    def _finish(self, call: Call, reduction: Reduction) -> None:
        session, self._reduction = self._session, None
        with self._open_call:
            changed, ranks = self._watch.changed(), session.transport.ranks
            if session.state.buffers:
                offer_buffers(call, ranks, changed, 1.0)
            reduction.finish()
            if session.state.buffers:
                self._watch.write(merge_buffers(call, ranks, changed, 1.0, self._watch.before))
                self._watch = BufferWatch(session.state, session.state.buffers)
            call.exchange()
        session.loaded = None


def _on_gradient(wrapper: "weakref.ref[DataParallel]", parameter: Tensor) -> None:
    if (alive := wrapper()) is not None:
        alive._gradient_ready(parameter)
