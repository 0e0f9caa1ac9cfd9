"""`Trainer`: it owns the optimizer, so it is free to plan, to move state and to recover."""

import contextlib
import logging
import math
import multiprocessing.util
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from loftnn import serialization as portable
from loftnn.accelerator import DeviceLike
from loftnn.comm.consistency import CLOSING
from loftnn.comm.job import uncaught_error
from loftnn.configuration import ProcessConfiguration, Recovery, Sites
from loftnn.engine import training_state as storing
from loftnn.engine.engine import Training
from loftnn.engine.modes import adopt, conditions_of, under
from loftnn.engine.optimizer import Optimization, SchedulerFactory
from loftnn.engine.replanner import Replanner
from loftnn.engine.session import Loss, Session
from loftnn.errors import (
    CheckpointError,
    InputError,
    LoftError,
    NoCheckpointError,
    PeerLostError,
    RankFailedError,
)
from loftnn.files import PathLike
from loftnn.measure.optimizers import OptimizerFactory
from loftnn.plan import Plan, PlanOptions
from loftnn.recovery.supervisor import Recovering
from loftnn.runtime.trace import Trace
from loftnn.sites.merger import Merging
from loftnn.state.checkpoint import checked_path
from loftnn.state.store import MemoryBudget
from loftnn.state.weights import WeightsLike
from loftnn.trees import map_leaves

log = logging.getLogger("loftnn")


class Trainer:
    """Trains `model` on all ranks of the job, with the result of one process.

    Every rank makes the same calls with the same batch. With `data="local"` each passes its own
    samples instead, and one without any calls `follow`. `optimizer` gets this rank's
    (name, parameter) pairs. Without a launcher it trains in one process. A model on meta needs
    `weights`: a safetensors path, or a function that initialises one module.

    With `recovery` it outlives lost ranks. With `sites`, each site trains on its own, and all
    that is said here of the job holds for each site.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Loss,
        optimizer: OptimizerFactory,
        *,
        sample: tuple[Any, Any] | None,
        plan: Plan | PlanOptions | None = None,
        scheduler: SchedulerFactory | None = None,
        max_grad_norm: float | None = None,
        loss_weight: Callable[[Any], Any] | None = None,
        data: str = "shared",
        compression: str | None = None,
        weights: WeightsLike | None = None,
        device: DeviceLike | None = None,
        process_config: ProcessConfiguration | None = None,
        recovery: Recovery | None = None,
        sites: Sites | None = None,
    ) -> None:
        _check(recovery, sites)
        self._recovering: Recovering | None = None
        self._merging: Merging | None = None
        self._closed, budget = False, MemoryBudget()
        with contextlib.ExitStack() as undo:
            if sites:
                self._merging = Merging(sites, process_config, budget)
                undo.callback(self._merging.close)
            part = self._merging.part if self._merging else None
            self._session = session = Session(
                model, process_config, device, weights, part, bool(recovery)
            )
            with session.starting():
                self._training = Training(
                    session,
                    Optimization(session, optimizer, scheduler),
                    (loss_fn, loss_weight),
                    sample,
                    data,
                    PlanOptions() if plan is None else plan,
                    max_grad_norm,
                    compression,
                    budget,
                )
                self._start(recovery)
            undo.pop_all()
        if self._recovering or self._merging:  # their last call must not be left out
            self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=1)

    def _start(self, recovery: Recovery | None) -> None:
        training, membership = self._training, self._session.job.membership
        if recovery and membership:
            self._recovering = Recovering(training, membership, recovery)
        if isinstance(options := training.wish, PlanOptions) and (recovery or not options.cluster):
            training.attendants.append(Replanner(training, options))
        if self._recovering:
            return self._recovering.start()
        training.meet()
        training.start(must_measure=False)
        if self._merging:
            self._merging.start(training)

    @property
    def plan(self) -> Plan:
        return self._training.plan

    @property
    def optimizer(self) -> Optimizer:
        return self._training.optimization.optimizer

    @property
    def steps(self) -> int:
        return self._training.pipeline.training_calls

    @property
    def ranks(self) -> list[int]:
        """Those that train together now, this one among them. The lowest has the checkpoints."""
        return list(self._session.transport.global_ranks)

    @property
    def should_stop(self) -> bool:
        """The same on every rank: whether any had called `request_stop` before the last step."""
        return self._training.stop_agreed

    def request_stop(self) -> None:
        """Any one rank may call this, in a signal handler too."""
        self._training.stop_wanted = True

    def step(self, inputs: Any, targets: Any = None) -> float:
        """One optimizer step on the batch. Every rank gets the whole batch's loss."""
        return float(self._run(lambda: self._training.step(inputs, targets), (inputs, targets)))

    def evaluate(self, inputs: Any, targets: Any = None) -> float:
        """The batch's loss in eval mode, on every rank."""
        return float(self._repeatably(self._training.evaluate, inputs, targets))

    def predict(self, inputs: Any) -> Any:
        """The model's outputs in eval mode, for this rank's inputs."""
        return self._repeatably(self._training.predict, inputs)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole model's state on the CPU, on every rank. All ranks call this.

        With sites, it first calls `merge`.
        """
        return dict(self._repeatably(self._training.state_dict, self._merge))

    def merge(self, wait_seconds: float = 0.0) -> bool:
        """With sites: waits for those in contact to call it too, and merges with them.

        It waits that long for the others' next contact. True if all sites then have one model.
        """
        if not self._merging:
            raise InputError("merge() is for a Trainer with sites=. Other ranks have one model.")
        if not (isinstance(wait_seconds, (int, float)) and 0 <= wait_seconds < math.inf):
            raise InputError(f"wait_seconds is {wait_seconds!r}. Give a number of 0 or more.")
        self._training.announce("merge", argument=[wait_seconds])
        return self._merging.settle(wait_seconds)

    def save(self, path: PathLike, extra: Any = None) -> None:
        """Writes a checkpoint into that folder, on the lowest rank. All ranks call this.

        `extra` is the script's own, such as its epoch: numbers and strings in lists and dicts.
        """
        self._repeatably(self._save, str(checked_path(path)), portable.to_json(extra, "extra"))

    def load(self, path: PathLike) -> Any:
        """Goes on from a checkpoint of any plan, and gives its `extra`. All ranks call this."""
        if self._recovering and self._recovering.is_new:
            log.warning("This rank has rejoined a job at step %d, so it loads nothing.", self.steps)
            return None
        folder = str(checked_path(path))
        try:
            return self._run(lambda: self._load(folder))
        except NoCheckpointError as error:
            if not (self._recovering and self.ranks[0]):
                raise
            # A script must not take this for its first run.
            raise CheckpointError(f"Rank 0 is lost, and may have the checkpoint. {error}") from None

    @contextlib.contextmanager
    def tracing(self) -> Iterator[Trace]:
        """Records the steps inside a `with` block, which every rank enters."""
        if self._training.tracer is not None:
            raise InputError("A trace is already under way. End its `with` block first.")
        trace = Trace([], None)
        self._repeatably(self._training.start_trace)
        try:
            yield trace
            vars(trace).update(vars(self._repeatably(self._training.end_trace)))
        finally:
            self._training.tracer = None

    def follow(self) -> None:
        """On a rank without data: serves the other ranks' calls until they close or exit."""
        if not self._training.follows:
            raise InputError("follow() is for a rank with data='local' and sample=None.")
        while self._run(self._serve) is not False:
            pass
        self._leave()

    def close(self) -> None:
        """With sites, it first calls `merge`."""
        try:
            if not (self._closed or self._training.follows):
                # A fault that ends the job has been raised already, by the call that it hit.
                with contextlib.suppress(LoftError):
                    self._repeatably(self._close_together)
        finally:
            self._leave()

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return self.close()
        self._interrupt(error)
        if not isinstance(error, SystemExit):
            self._session.transport.report(error)
        self._leave()

    def _exit(self) -> None:
        self.__exit__(None, uncaught_error(), None)

    def _leave(self) -> None:
        self._closed = True
        if self._recovering or self._merging:
            self._at_exit.cancel()
        if self._merging:
            self._merging.close()
        self._session.close()

    def _interrupt(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt) and (membership := self._session.job.membership):
            rank = self._session.job.process.rank
            membership.end_job(f"Rank {rank} was interrupted (Ctrl-C).")

    def _run(self, call: Callable[[], Any], batch: Any = None, repeatable: bool = False) -> Any:
        if self._closed or not self._recovering:
            return call()
        try:
            return self._recovering.run(call, batch, repeatable)
        except KeyboardInterrupt as error:
            self._interrupt(error)
            raise

    def _repeatably(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For a call that changes nothing. A recovery may make it again after it has returned."""
        if not self._recovering:
            return function(*arguments)
        state, device = self._session.state, self._session.device
        kept = map_leaves(lambda x: x.clone() if isinstance(x, Tensor) else x, arguments)
        conditions = conditions_of(state, device)

        def call() -> Any:
            with under(state, device, conditions):
                return function(*kept)

        return self._run(call, repeatable=True)

    def _merge(self) -> None:
        if self._merging:
            self._merging.settle(0.0)

    def _save(self, folder: str, extra: Any) -> None:
        training, merging = self._training, self._merging
        training.announce("save", argument=[folder, extra])
        with self._session.call("saving a checkpoint") as call:
            training.repeat_changes()
            path = merging.folder_for(Path(folder), True) if merging else Path(folder)
            storing.save(
                training, call, path, {"extra": extra, "site": merging and merging.facts()}
            )

    def _load(self, folder: str) -> Any:
        training, merging = self._training, self._merging
        training.announce("load", argument=[folder])
        with self._session.call("loading a checkpoint") as call:
            path = merging.folder_for(Path(folder), False) if merging else Path(folder)
            facts = storing.load(training, call, path, merging.check if merging else lambda _: None)
        if merging:
            merging.resume(facts["site"])
        if self._recovering:
            self._recovering.protecting.secure()
        return training.result

    def _close_together(self) -> None:
        if self._recovering:
            self._recovering.begin_closing()
        if self._recovering or self._merging:
            self._training.announce(CLOSING)
            self._merge()
            with self._session.call(CLOSING) as call:  # a rank may need this one to recover
                call.exchange()

    def _serve(self) -> bool:
        """One call of the ranks with data. False once they have ended."""
        training = self._training
        assert training.local is not None
        if not (heard := training.local.listen(may_leave=not self._recovering)):
            return False
        name, settings = heard
        calls: dict[str, Callable[..., Any]] = {
            "step": lambda: training.step(None, None),
            "replay": lambda: training.step(None, None, replay=True),
            "evaluate": lambda: training.evaluate(None, None),
            "predict": lambda: training.predict(None),
            "state_dict": lambda: training.state_dict(self._merge),
            "merge": self.merge,
            "save": self._save,
            "load": self._load,
            "tracing": training.start_trace,
            "the end of tracing": training.end_trace,
            CLOSING: self._close_together,
        }
        training.heard_changes = settings["changes"]
        try:
            with adopt(self._session.state, self._session.device, settings):
                calls[name](*settings["argument"] or ())
        except PeerLostError:
            if name != CLOSING:
                raise
        except Exception as error:  # the ranks with data raise it too, and may go on
            if not isinstance(error, (InputError, RankFailedError, CheckpointError)):
                traceback.print_exc()
        return name != CLOSING


def _check(recovery: Any, sites: Any) -> None:
    for name, value, kind in (("recovery", recovery, Recovery), ("sites", sites, Sites)):
        if not (value is None or isinstance(value, kind)):
            raise InputError(f"{name} must be a loftnn.{kind.__name__} or None, not {value!r}.")
    if recovery and sites:
        raise InputError(
            "recovery= and sites= cannot be combined. The other sites outlive a lost one anyway: "
            "save checkpoints, and restart that site from its last."
        )
