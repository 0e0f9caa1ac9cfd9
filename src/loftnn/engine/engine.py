"""A `Trainer`'s calls, on the ranks that are there now."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from loftnn import process_memory
from loftnn.engine.local_data import LocalData, NoSamples, Union
from loftnn.engine.modes import conditions_of
from loftnn.engine.optimizer import Optimization
from loftnn.engine.param_groups import Change
from loftnn.engine.pipeline import Pipeline
from loftnn.engine.planner import in_job, split_sample
from loftnn.engine.session import Loss, Session, positive_norm
from loftnn.errors import InputError, PlanError
from loftnn.plan import Plan, PlanOptions, Stage, one_of
from loftnn.planning.schedule import Instruction, Op
from loftnn.runtime.trace import Trace, Tracer, recorded
from loftnn.runtime.transaction import clip
from loftnn.state.store import MemoryBudget


class StepHook(Protocol):
    """Work between steps. Its ranks tell each other what they need to with a step's last
    exchange, which so costs no trip of its own."""

    def note(self) -> Any:
        """JSON."""

    def before_step(self, notes: Sequence[Any] | None) -> None:
        """With each rank's note from the last step, unless the ranks have changed since."""


class Training:
    """Every rank makes the same calls. `wish` is the plan or the options that the script gave."""

    def __init__(
        self,
        session: Session,
        optimization: Optimization,
        loss: tuple[Loss, Any],
        sample: Any,
        data: str,
        wish: Plan | PlanOptions,
        max_grad_norm: float | None,
        compression: str | None,
        budget: MemoryBudget,
    ) -> None:
        if not isinstance(wish, (Plan, PlanOptions)):
            raise PlanError(
                f"plan must be a loftnn.Plan, a loftnn.PlanOptions or None, not {wish!r}."
            )
        self.session, self.optimization, self.wish = session, optimization, wish
        self._loss, self._sample, self._compression = loss, sample, compression
        self._data = one_of(data, "data", ["shared", "local"])
        self.follows = sample is None
        if max_grad_norm is not None:
            max_grad_norm = positive_norm(max_grad_norm, "max_grad_norm")
        self._max_grad_norm = max_grad_norm
        self.first_conditions = conditions_of(session.state, session.device)
        self.budget = budget
        self.on_samples: Callable[[int], None] = lambda _: None  # after each step
        self.attendants: list[StepHook] = []
        # The version counts the steps and loads. `result` is that of the last of them.
        self.version = self.stepped_to = self.last_rows = 0
        self.result: Any = None
        self.intact = False  # whether the model and the optimizer hold that version
        self.last_seconds: float | None = None  # of a step
        self.heard_changes: list[Change] | None = None  # on a follower
        self.stop_wanted = self.stop_agreed = False
        self.local: LocalData | None = None
        self.tracer: Tracer | None = None
        self._pipeline: Pipeline | None = None
        self._notes: list[Any] | None = None

    @property
    def pipeline(self) -> Pipeline:
        assert self._pipeline is not None
        return self._pipeline

    @property
    def has_prices(self) -> bool:
        return self._pipeline is not None and self._pipeline.has_stored_prices

    def meet(self) -> None:
        """At the start, and whenever the ranks have changed. A plan must follow."""
        session, invariants = self.session, {"data": self._data}
        with session.call("starting", invariants, "Pass the same on every rank.") as call:
            if self._data == "shared":
                if self._sample is None:
                    raise InputError("A rank without a sample needs data='local', on every rank.")
                split_sample(self._sample)
            call.exchange()
        self.local = LocalData(session, self._sample) if self._data == "local" else None
        example = self.local.example if self.local else None
        self._pipeline = Pipeline(
            session,
            example.inputs if example else split_sample(self._sample)[0],
            *self._loss,
            self._compression,
            local_rows=dict(example.local.counts) if example else None,
            earlier=self._pipeline,
        )
        self._notes, self.last_seconds = None, None
        self.tracer = self.tracer and Tracer(session.transport)

    def start(self, must_measure: bool) -> None:
        wish, pipeline = self.wish, self.pipeline
        if isinstance(wish, Plan):
            if must_measure:
                pipeline.measure(PlanOptions(), self.optimization.factory, wish.channels_last)
            plan = self.session.from_job(wish)
        elif self.session.world_size == 1 and not (
            process_memory.stated_limit(wish.memory_limit) or wish.cluster
        ):  # there is nothing to choose
            plan = Plan([Stage(0, [0])], wish.num_microbatches or 1, compression=wish.compression)
        else:
            plan = pipeline.plan(wish, self.optimization.factory)
        pipeline.follow(plan)
        self.optimization.build()
        self.took_up_plan()

    def took_up_plan(self) -> None:
        self.plan = in_job(self.pipeline.executor.plan, self.session.transport.global_ranks)
        self.budget.resize(self.pipeline.spare_bytes())
        self.intact = True

    def step(self, inputs: Any, targets: Any, replay: bool = False) -> float:
        try:
            union = self.announce("replay" if replay else "step", (inputs, targets, True))
        except NoSamples:
            if not replay:
                raise
            self.pipeline.training_calls += 1  # they were all on a lost device
            self.repeat_changes()
            return self._update(None, 0.0)
        notes, self._notes = self._notes, None
        for place, attendant in enumerate(() if replay else self.attendants):
            attendant.before_step(notes and [note[place] for note in notes])
        start = time.perf_counter()
        self.optimization.optimizer.zero_grad()
        for _, parameter in self.session.named_parameters():  # the optimizer may leave some out
            parameter.grad = None
        with self.tracer.step() if self.tracer else contextlib.nullcontext():
            result = self.pipeline.run(
                "a training step",
                inputs,
                targets,
                with_loss=True,
                backward=True,
                with_norm=self._max_grad_norm is not None,
                union=union,
                check=self.repeat_changes,
                note=lambda: [*(found.note() for found in self.attendants), self.stop_wanted],
            )
            with recorded(self.session.transport.recorder, Instruction(Op.UPDATE)):
                loss = self._update(result.loss, result.gradient_norm)
        self._notes, self.last_rows = None if replay else result.notes, result.rows
        self.on_samples(result.rows)
        self.stop_agreed = self.stop_agreed or any(note[-1] for note in result.notes)
        self.last_seconds = time.perf_counter() - start
        return loss

    def repeat_changes(self) -> None:
        if self.heard_changes is not None:
            self.optimization.repeat(self.heard_changes)

    def _update(self, loss: float | None, gradient_norm: float) -> float:
        self.intact = False
        try:
            if self._max_grad_norm is not None:
                parameters = [parameter for _, parameter in self.session.named_parameters()]
                clip(parameters, gradient_norm, self._max_grad_norm)
            self.optimization.update(loss)
        except BaseException as error:
            self.session.transport.report(error)  # the other ranks have stepped, so this is final
            raise
        self.version, self.intact = self.version + 1, True
        self.stepped_to = max(self.stepped_to, self.version)
        self.result = float("nan") if loss is None else loss
        return float(self.result)

    def evaluate(self, inputs: Any, targets: Any) -> Any:
        union = self.announce("evaluate", (inputs, targets, True))
        with self._evaluating():
            return self.pipeline.run(
                "an evaluation", inputs, targets, with_loss=True, union=union
            ).loss

    def predict(self, inputs: Any) -> Any:
        union = self.announce("predict", (inputs, None, False))
        with self._evaluating():
            return self.pipeline.run(
                "a prediction", inputs, None, with_loss=False, gather=True, union=union
            ).outputs

    def state_dict(self, first: Callable[[], None]) -> dict[str, Any]:
        self.announce("state_dict")
        first()
        return self.session.full_state_dict(self.local.holders if self.local else None)

    def start_trace(self) -> None:
        self.announce("tracing")
        with self.session.call("starting a trace") as call:
            call.exchange()
        self.tracer = self.tracer or Tracer(self.session.transport)

    def end_trace(self) -> Trace:
        self.announce("the end of tracing")
        tracer, trace = self.tracer or Tracer(self.session.transport), self.pipeline.new_trace()
        with self.session.call("ending a trace") as call:
            tracer.merge(call, trace, self.pipeline.executor.plan.stages[0].ranks[0])
        self.tracer = None
        return trace

    def announce(
        self, name: str, batch: tuple[Any, Any, bool] | None = None, argument: Any = None
    ) -> Union | None:
        if self.local is None:
            return None
        changes = [] if self.follows else self.optimization.changes()
        return self.local.announce(name, {"changes": changes, "argument": argument}, batch)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self.session.model.modules()}
        self.session.model.eval()
        try:
            yield
        finally:
            for module, training in modes.items():  # parents first, since train() recurses
                if module.training != training:
                    module.train(training)
