"""The methods of `Trainer` that all ranks call, each as a command."""

import contextlib
import math
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from loftnn.comm.consistency import CLOSING
from loftnn.comm.job import Job
from loftnn.engine import checkpointing
from loftnn.engine.engine import Command, Engine
from loftnn.engine.leveling import level_replicas
from loftnn.engine.local_data import LocalData
from loftnn.engine.modes import Modes, evaluating
from loftnn.engine.replanner import plan_again
from loftnn.errors import CheckpointError, InputError, PeerLostError, RankFailedError
from loftnn.graph.randomness import seed_from
from loftnn.planning.schedule import Instruction, Op
from loftnn.runtime.exactness import NeedsAnotherPlan
from loftnn.runtime.summary import Result
from loftnn.runtime.trace import Trace, Tracer, recorded
from loftnn.runtime.work import GlobalBatch, Purpose, Work
from loftnn.serialization import from_json, to_json
from loftnn.state.exporting import save_pretrained
from loftnn.state.state_dicts import full_state_dict
from loftnn.trees import flatten

CLOSED = object()  # what `Follow` gives once there is nothing left to follow


@dataclass(frozen=True)
class BatchCommand(Command):
    """A command that runs batches, as if they were one. Their samples are never announced."""

    purpose: ClassVar[Purpose]
    samples: tuple[tuple[Any, Any], ...] = ()  # the inputs and the targets of each batch
    announced: tuple[GlobalBatch, ...] = ()  # with local data, the samples of all ranks

    def announce(self, local_data: LocalData) -> Command:
        empty, with_loss = type(self)().to_json(), self.purpose is not Purpose.PREDICTION
        batches = local_data.announce_batches(self.name, empty, self.samples, with_loss)
        return replace(self, announced=batches)

    def run_batches(self, engine: Engine, **options: Any) -> tuple[Result, int]:
        """Gives the batches to the executor, with more fields for the last one's `Work`.

        Also gives their rows.
        """
        purpose, training = self.purpose, self.purpose is Purpose.TRAINING
        batches = self.announced or tuple(
            engine.executor.shared_batch(purpose, *pair, purpose is not Purpose.PREDICTION)
            for pair in self.samples
        )
        work = Work(purpose, batches[-1], engine.progress.next_seed(training), step_batches=batches)
        earlier = [
            replace(work, batch=batch, seed=engine.progress.next_seed(training, place))
            for place, batch in enumerate(batches[:-1])
        ]
        while True:
            described = engine.optimizer.description() if training else None
            try:
                result = engine.executor.run(
                    *earlier, replace(work, optimizer=described, **options)
                )
                break
            except NeedsAnotherPlan:
                pass
            plan_again(engine)
        engine.progress = engine.progress.after_batch(training)
        return result, work.rows


class Step(BatchCommand):
    """Runs the hooks, and then one optimizer step. Gives the batch's loss."""

    name, purpose = "step", Purpose.TRAINING

    def run(self, engine: Engine) -> Any:
        statuses, engine.statuses = engine.statuses, None
        for place, hook in enumerate(engine.hooks):
            hook.before_step(statuses and statuses[place])
        engine.statuses = self.run_and_update(engine)
        return engine.progress.result

    def run_and_update(self, engine: Engine) -> list[Any]:
        """Runs the batch and updates the weights. Gives the statuses of the hooks."""
        start, optimizer = time.perf_counter(), engine.optimizer
        if engine.local_data:
            with engine.job.sharing_input_errors(self.purpose.value):
                engine.local_data.repeat_changes()
        optimizer.zero_grad()
        level_replicas(engine.model, engine.progress.steps)
        with engine.tracer.step() if engine.tracer else contextlib.nullcontext():
            sources = [engine.stop, *engine.hooks]
            result, rows = self.run_batches(engine, with_norm=True, status_sources=sources)
            with recorded(engine.job.transport.recorder, Instruction(Op.UPDATE)):
                update(engine, result.loss, result.gradient_norm)
        stop_wanted, *statuses = result.statuses
        engine.stop.agreed |= any(stop_wanted)
        for hook in engine.hooks:
            hook.after_step(rows, time.perf_counter() - start)
        return statuses


def update(engine: Engine, loss: float | None, gradient_norm: float | None) -> None:
    """Steps the optimizer, which makes a new version. Without a loss, only the schedule moves."""
    engine.holds_version = False
    with engine.job.errors_end_job():  # the other ranks have stepped
        engine.optimizer.step(loss, gradient_norm or 0.0)
    progress = replace(engine.progress, grad_norm=gradient_norm)
    engine.progress = progress.after_change(math.nan if loss is None else loss)
    engine.holds_version = True


@dataclass(frozen=True)
class StepScheduler(Command):
    """Steps a scheduler that the script drives, with a metric if it takes one."""

    name = "step_scheduler"
    metric: float | None

    def run(self, engine: Engine) -> None:
        with engine.job.call("stepping the scheduler") as call:
            if engine.local_data:
                engine.local_data.repeat_changes()
            engine.optimizer.check_metric(self.metric)
            metric = from_json(call.exchange(to_json(self.metric))[0])
        engine.holds_version = False
        with engine.job.errors_end_job():
            engine.optimizer.step_scheduler(metric)
        engine.progress, engine.holds_version = engine.progress.after_change(None), True
        for hook in engine.hooks:
            hook.after_change()


class Evaluate(BatchCommand):
    """Gives the batch's loss in eval mode."""

    name, purpose, read_only = "evaluate", Purpose.EVALUATION, True

    def run(self, engine: Engine) -> Any:
        with evaluating(engine.state):
            return self.run_batches(engine)[0].loss


class Predict(BatchCommand):
    """Gives the model's outputs in eval mode, for this rank's inputs."""

    name, purpose, read_only = "predict", Purpose.PREDICTION, True

    def run(self, engine: Engine) -> Any:
        with evaluating(engine.state):
            return self.run_batches(engine)[0].outputs


class PredictLast(Predict):
    """Like `Predict`, but of a language model's outputs only the last position's logits travel."""

    name = "generate"

    def run(self, engine: Engine) -> Any:
        def select(outputs: Any) -> Any:
            leaves, structure = flatten(outputs)
            logits = outputs["logits"]
            return structure.build(x[:, -1:].clone() if x is logits else None for x in leaves)

        with evaluating(engine.state):
            return self.run_batches(engine, select=select)[0].outputs


class ShareGenerator(Command):
    """Gives the state of the lowest rank's random generator for the CPU."""

    name, read_only = "generate", True

    def run(self, engine: Engine) -> Tensor:
        return lowest_generator(engine.job)


def lowest_generator(job: Job) -> Tensor:
    with job.call("sharing the random generator") as call:
        text = call.exchange(call.rank or torch.get_rng_state().numpy().tobytes().hex())[0]
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)


@dataclass(frozen=True)
class RunBatch(Command):
    """Runs a batch for a trainer that has its own optimizer, in the modes that the script has set.

    With `backward` it adds the gradients to `.grad`, and does no more. `place` is where that
    trainer is in its run, and decides the random streams. It is never announced or run again.
    """

    name = "run a batch"
    inputs: Any
    targets: Any
    backward: bool
    place: Any
    select: Callable[[Any], Any]

    def run(self, engine: Engine) -> Result:
        purpose = Purpose.TRAINING if self.backward else Purpose.EVALUATION
        batch = engine.executor.shared_batch(purpose, self.inputs, self.targets, True)
        seed = seed_from(engine.progress.seed, self.backward, self.place)
        return engine.executor.run(Work(purpose, batch, seed, select=self.select))


class GatherState(Command):
    """Gives the whole model's state dict, on every rank with data."""

    name, read_only = "state_dict", True

    def run(self, engine: Engine) -> dict[str, Any]:
        ranks = engine.local_data.data_ranks if engine.local_data else None
        return full_state_dict(engine.model, ranks)


@dataclass(frozen=True)
class Save(Command):
    """Writes a checkpoint, with the script's `extra` as JSON."""

    name, read_only = "save", True
    folder: str
    extra: Any
    keeps_previous: bool = False

    def run(self, engine: Engine) -> None:
        checkpointing.save(engine, Path(self.folder), self.extra, self.keeps_previous)


@dataclass(frozen=True)
class Load(Command):
    """Goes on from a checkpoint, and gives its `extra`."""

    name, needs_state = "load", False
    folder: str

    def run(self, engine: Engine) -> Any:
        checkpointing.load(engine, Path(self.folder))
        return engine.progress.result


@dataclass(frozen=True)
class SavePretrained(Command):
    """Writes the model, or its adapter, as a folder that its own library loads."""

    name, read_only = "save_pretrained", True
    folder: str

    def run(self, engine: Engine) -> None:
        save_pretrained(engine.model, Path(self.folder), engine.budget)


class StartTrace(Command):
    """Records the steps from here on."""

    name, read_only = "tracing", True

    def run(self, engine: Engine) -> None:
        engine.job.transport.barrier("starting a trace")
        engine.tracer = engine.tracer or Tracer(engine.job.transport)


class EndTrace(Command):
    """Gives the trace of all ranks since `StartTrace`, beside the planner's prediction."""

    name, read_only = "the end of tracing", True

    def run(self, engine: Engine) -> Trace:
        plan, tracer = engine.executor.plan, engine.tracer or Tracer(engine.job.transport)
        trace = engine.planner.new_trace(plan)
        with engine.job.call("ending a trace") as call:
            tracer.merge(call, trace, plan.stages[0].ranks[0])
        engine.tracer = None
        return trace


class Close(Command):
    """Waits for all ranks to close, since a rank may need this one to recover."""

    name, read_only, needs_state = CLOSING, True, False

    def run(self, engine: Engine) -> None:
        for hook in engine.hooks:
            hook.before_close()
        engine.job.transport.barrier(CLOSING)


class Follow(Command):
    """On a rank without data, runs the next command that the others announce."""

    name, needs_state = "follow", False

    def announce(self, local_data: LocalData) -> Command:
        return self

    def run(self, engine: Engine) -> object:
        assert engine.local_data is not None
        if not (heard := engine.local_data.listen(may_leave=not engine.job.recovers)):
            return CLOSED
        try:
            with Modes(*heard.modes).adopt(engine.model):
                engine.run(Command.from_json(heard.command))
        except PeerLostError:
            if heard.name != CLOSING:
                raise
        except Exception as error:  # the ranks with data raise it too, and may go on
            if not isinstance(error, (InputError, RankFailedError, CheckpointError)):
                traceback.print_exc()
        return CLOSED if heard.name == CLOSING else None
