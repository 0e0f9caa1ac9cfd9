"""A model that is cut while another library's trainer trains it, and is whole before and after.

That trainer keeps its optimizer, with all parameters on every rank. Those of other stages are on
meta and get no gradient, so it passes over them.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from loftnn.comm.job import Job
from loftnn.engine.engine import Engine, Settings
from loftnn.engine.optimizer import LocalOptimizer, placed_state
from loftnn.errors import InputError, PlanError
from loftnn.graph import quantized
from loftnn.graph.state import ModelState
from loftnn.graph.watching import has_hooks
from loftnn.integrations.steps import Step, Steps
from loftnn.plan import Plan, PlanOptions
from loftnn.runtime.clipping import clip
from loftnn.runtime.loss import Objective
from loftnn.runtime.ownership import Holders, whole_on
from loftnn.serialization import from_json, to_json
from loftnn.state.distributed_model import DistributedModel
from loftnn.state.exporting import save_pretrained
from loftnn.state.state_dicts import full_state_dict
from loftnn.state.store import MemoryBudget
from loftnn.state.transfer import Entry, moves_for, transfer


def from_lowest(job: Job, what: str, function: Callable[[], Any]) -> Any:
    """Every rank calls this. The lowest runs `function`, and all get its result or its error."""
    with job.call(what) as call:
        own = None if call.rank else function()
        found = call.exchange(to_json(own, what.capitalize(), classes=[np.ndarray]))[0]
    return from_json(found, classes=[np.ndarray]) if call.rank else own


class _PlannedFor(torch.optim.AdamW):
    """The optimizer that plans assume. Its third copy stands for the gradients that wait.

    Since it is not torch's own, plans leave the layout of the parameters as it is.
    """

    def __init__(self, named: Any) -> None:
        super().__init__(named, amsgrad=True, fused=True)


class Training:
    """Cuts `model` at its first training step. All ranks make each call.

    `owners` and `metrics` are as for `Steps`.
    """

    def __init__(
        self,
        job: Job,
        model: nn.Module,
        plan: Plan | PlanOptions,
        compression: str | None,
        owners: Sequence[Any],
        metrics: Callable[[], Sequence[str]] = tuple,
    ) -> None:
        compiled = model._compiled_call_impl or hasattr(model, "_orig_mod")
        if compiled or getattr(model, "_compiler_ctx", None) or has_hooks(model):
            raise InputError(
                "This trainer cannot cut a model that is compiled, or has hooks on its outermost "
                "module. Leave those out, or use loftnn.Trainer."
            )
        self._job, self.model, self._requested, self._compression = job, model, plan, compression
        self._owners, self._metrics = owners, metrics
        self.plan: Plan | None = None
        self.optimizer: Optimizer | None = None
        self.lowest_is_newer = False  # whether it has loaded weights that the others lack
        self._engine: Engine | None = None
        self._running = False

    @property
    def is_cut(self) -> bool:
        return self._engine is not None

    def run(self, step: Step, batch: Any, backward: bool, place: Any) -> Any:
        """What `step(batch)` gives in one process. `place` is where the trainer is in its run."""
        if self._running:
            return step(batch)
        if not (self._engine or backward):
            self.make_whole()
            return step(batch)
        self._running = True
        try:
            if not self._engine:
                self._steps = Steps(self.model, self._owners, self._metrics())
            if (inputs := self._steps.inputs_of(step, batch, backward)) is None:
                return step(batch)
            return self._steps.finish(self._engine or self._cut(inputs), inputs, batch, place)
        finally:
            self._running = False

    def clip(self, max_norm: float) -> Tensor:
        """Clips by the norm over all stages, and gives that norm."""
        if not self._engine:
            return nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)
        norm = self._engine.model.gradient_norm()
        clip(self._engine.model.named_parameters().values(), norm, max_norm)
        return torch.tensor(norm)

    def make_whole(self) -> None:
        """Gives every rank the whole model. The optimizer's state stays where it is."""
        engine, self._engine = self._engine, None
        if engine or self.lowest_is_newer:
            with self._following_parameters():
                model = engine.model if engine else self._distributed(self.model)
                if engine:
                    self._restore_frozen(engine.state)
                    del self._frozen, self._steps
                model.place(whole_on(model.state.names, self._job.transport.ranks))
                quantized.restore(self.model)
        self.lowest_is_newer = False

    def save_pretrained(self, folder: str) -> None:
        assert self._engine is not None
        save_pretrained(self._engine.model, Path(folder), self._engine.budget)

    def state_dict(self) -> dict[str, Any]:
        """The whole model's state on the lowest rank. Other ranks get what they have."""
        if not (engine := self._engine):
            return self.model.state_dict()
        with self._following_parameters():
            borrowed = [] if self._job.rank else self._restore_frozen(engine.state)
            gathered = full_state_dict(engine.model, [0])
            own = self.model.state_dict().items()  # it also has what metrics keep
            entries = {
                name: value for name, value in own if quantized.SCALES not in name
            } | gathered
            for name in borrowed:
                engine.state.replace(name, torch.empty_like(engine.state[name], device="meta"))
        return entries

    def optimizer_state_dict(self) -> dict[str, Any]:
        """The optimizer's whole state on the lowest rank, as one process would have it."""
        assert self.optimizer is not None
        parameters, stored = dict(self.model.named_parameters()), self.optimizer.state_dict()
        members = (p for group in self.optimizer.param_groups for p in group["params"])
        places = {parameter: place for place, parameter in enumerate(members)}
        for name, state in self._move_state(whole_on(parameters, [0])):
            stored["state"][places[parameters[name]]] = state
        return stored

    def _cut(self, inputs: Mapping[str, Any]) -> Engine:
        objective = Objective(self._steps.loss_of_piece, None)
        settings = Settings(
            objective,
            (inputs, None),
            "shared",
            self._requested,
            self._compression,
            may_replan=False,
        )
        with self._following_parameters():
            model = self._distributed(self._steps.network.twin)
            state, budget = model.state, MemoryBudget()
            if device := vars(state.model).get("_kernels_device"):
                vars(self.model)["_kernels_device"] = device
            frozen = {n: state[n].data for n in state.parameters if not state[n].requires_grad}
            with self._job.errors_end_job():
                optimizer = LocalOptimizer(model, _PlannedFor, None, None)
                engine = Engine(model, optimizer, settings, budget)
                engine.start()
        if any(stage.shard for stage in engine.plan.stages):
            raise PlanError(
                "The plan has a sharded stage, which this trainer's optimizer cannot follow. Add "
                "memory or devices, or use loftnn.Trainer."
            )
        if engine.plan.explanation and not self._job.rank:
            print(f"\n{engine.plan.explanation}\n", flush=True)
        # On the disk, so that they need not travel back when the model becomes whole again.
        self._frozen = MemoryBudget().store()
        for name in (name for name in frozen if state[name].is_meta):
            self._frozen.put(name, None, [frozen[name]])
        self._engine, self.plan, self.lowest_is_newer = engine, engine.plan, False
        self._spread_optimizer_state(model.holders)
        return engine

    def _distributed(self, model: nn.Module) -> DistributedModel:
        quantized.expose(model)
        return DistributedModel(self._job, ModelState(model))

    def _restore_frozen(self, state: ModelState) -> list[str]:
        names = [name for name in self._frozen.contents() if state[name].is_meta]
        for name in names:
            state.replace(name, self._frozen.get(name)[0].to(self._job.device))
        return names

    def _spread_optimizer_state(self, holders: Holders) -> None:
        if optimizer := self.optimizer:
            parameters = dict(self.model.named_parameters())
            groups = {p: group for group in optimizer.param_groups for p in group["params"]}
            arrived = {parameters[name]: state for name, state in self._move_state(holders)}
            optimizer.state.clear()
            optimizer.state.update({p: placed_state(s, p, groups[p]) for p, s in arrived.items()})

    def _move_state(self, wanted: Holders) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the optimizer's state for the parameters that this rank wants, by their names."""
        assert self.optimizer is not None
        states = self.optimizer.state
        own = {name: states[p] for name, p in self.model.named_parameters() if states.get(p)}

        def read(name: str, _: Any) -> Entry:
            tensors: list[Tensor] = []
            return [to_json(own[name], f"The optimizer's state for {name!r}", tensors), *tensors]

        with self._job.call("moving the optimizer's state") as call:
            parts: dict[str, list[Any]] = {}
            for rank, names in enumerate(call.exchange(list(own))):
                for name in names:
                    parts.setdefault(name, []).append((rank, None))
            moves = moves_for(parts, {name: wanted[name] for name in parts})
            for name, _, (facts, *tensors) in transfer(call, moves, ModelState(self.model), read):
                yield (
                    name,
                    own.get(name) or from_json(facts, [t.to("cpu", copy=True) for t in tensors]),
                )
            call.exchange()

    @contextlib.contextmanager
    def _following_parameters(self) -> Iterator[None]:
        """Keeps the optimizer on the model's parameters, if the block has to replace some."""
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        yield
        now, optimizer = dict(self.model.named_parameters()), self.optimizer
        for group in optimizer.param_groups if optimizer else ():
            for place, old in enumerate(group["params"]):
                new = group["params"][place] = now.get(names.get(old, ""), old)
                if optimizer and new is not old and old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)
