"""The methods of `Trainer` that all ranks call, each as a command."""

import contextlib
import math
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from loftnn.comm.consistency import CLOSING
from loftnn.engine import checkpointing
from loftnn.engine.engine import Command, Engine
from loftnn.engine.local_data import LocalData
from loftnn.engine.modes import Modes, evaluating
from loftnn.errors import CheckpointError, InputError, PeerLostError, RankFailedError
from loftnn.planning.schedule import Instruction, Op
from loftnn.runtime.summary import Result
from loftnn.runtime.trace import Trace, Tracer, recorded
from loftnn.runtime.work import GlobalBatch, Purpose, Work
from loftnn.state.state_dicts import full_state_dict

CLOSED = object()  # what `Follow` gives once there is nothing left to follow


@dataclass(frozen=True)
class BatchCommand(Command):
    """A command that runs a batch. Its samples never travel with its announcement."""

    purpose: ClassVar[Purpose]
    inputs: Any = None
    targets: Any = None
    announced: GlobalBatch | None = None  # with local data, the samples of all ranks

    def announce(self, local_data: LocalData) -> Command:
        samples, with_loss = (self.inputs, self.targets), self.purpose is not Purpose.PREDICTION
        batch = local_data.announce_batch(self.name, type(self)().to_json(), samples, with_loss)
        return replace(self, announced=batch)

    def run_batch(self, engine: Engine, **options: Any) -> tuple[Result, int]:
        """Gives the batch to the executor, with more fields for its `Work`. Also gives its rows."""
        purpose, training = self.purpose, self.purpose is Purpose.TRAINING
        batch = self.announced or engine.executor.shared_batch(
            purpose, self.inputs, self.targets, purpose is not Purpose.PREDICTION
        )
        seed = engine.progress.next_seed(training)
        result = engine.executor.run(Work(purpose, batch, seed, **options))
        engine.progress = engine.progress.after_batch(training)
        return result, batch.inputs.rows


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
        with engine.tracer.step() if engine.tracer else contextlib.nullcontext():
            sources = [engine.stop, *engine.hooks]
            result, rows = self.run_batch(engine, with_norm=optimizer.clips, status_sources=sources)
            with recorded(engine.job.transport.recorder, Instruction(Op.UPDATE)):
                update(engine, result.loss, result.gradient_norm)
        stop_wanted, *statuses = result.statuses
        engine.stop.agreed |= any(stop_wanted)
        for hook in engine.hooks:
            hook.after_step(rows, time.perf_counter() - start)
        return statuses


def update(engine: Engine, loss: float | None, gradient_norm: float) -> None:
    """Steps the optimizer, which makes a new version. Without a loss, only the schedule moves."""
    engine.holds_version = False
    with engine.job.errors_end_job():  # the other ranks have stepped
        engine.optimizer.step(loss, gradient_norm)
    engine.progress = engine.progress.after_change(math.nan if loss is None else loss)
    engine.holds_version = True


class Evaluate(BatchCommand):
    """Gives the batch's loss in eval mode."""

    name, purpose, read_only = "evaluate", Purpose.EVALUATION, True

    def run(self, engine: Engine) -> Any:
        with evaluating(engine.state):
            return self.run_batch(engine)[0].loss


class Predict(BatchCommand):
    """Gives the model's outputs in eval mode, for this rank's inputs."""

    name, purpose, read_only = "predict", Purpose.PREDICTION, True

    def run(self, engine: Engine) -> Any:
        with evaluating(engine.state):
            return self.run_batch(engine)[0].outputs


class GatherState(Command):
    """Gives the whole model's state dict, on every rank with data."""

    name, read_only = "state_dict", True

    def run(self, engine: Engine) -> dict[str, Any]:
        for hook in engine.hooks:
            hook.finalise_model()
        ranks = engine.local_data.data_ranks if engine.local_data else None
        return full_state_dict(engine.model, ranks)


@dataclass(frozen=True)
class Save(Command):
    """Writes a checkpoint, with the script's `extra` as JSON."""

    name, read_only = "save", True
    folder: str
    extra: Any

    def run(self, engine: Engine) -> None:
        checkpointing.save(engine, Path(self.folder), self.extra)


@dataclass(frozen=True)
class Load(Command):
    """Goes on from a checkpoint, and gives its `extra`."""

    name = "load"
    folder: str

    def run(self, engine: Engine) -> Any:
        checkpointing.load(engine, Path(self.folder))
        return engine.progress.result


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
    """Waits for all ranks to close, since a rank may need this one to recover or to merge."""

    name, read_only = CLOSING, True

    def run(self, engine: Engine) -> None:
        for hook in engine.hooks:
            hook.finalise_model()
            hook.before_close()
        engine.job.transport.barrier(CLOSING)


class Follow(Command):
    """On a rank without data, runs the next command that the others announce."""

    name = "follow"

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
