"""What `Trainer` and the wrappers share: a model, a job, and where the model's tensors are."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.accelerator import DeviceLike, resolve_device
from loftnn.comm.call import Call
from loftnn.comm.job import Job, Part
from loftnn.comm.transport import Transport
from loftnn.configuration import ProcessConfiguration, checked_process
from loftnn.errors import InputError, PlanError
from loftnn.graph import randomness
from loftnn.graph.state import ModelState, uncompiled
from loftnn.net.packing import digest
from loftnn.plan import Plan, ranks_of, renumbered
from loftnn.state.placement import fetch, settle, whole_on
from loftnn.state.transfer import Holders, Rows
from loftnn.state.weights import Weights, WeightsLike
from loftnn.units import format_ranks

_COMPILED_PREFIX = "_orig_mod."
_PARTIAL = "This state dict lacks the weights that other ranks hold"


class Session:
    """Every rank makes one. Rank 0's weights count until `place` says otherwise."""

    def __init__(
        self,
        model: nn.Module,
        process: ProcessConfiguration | None,
        device: DeviceLike | None,
        weights: WeightsLike | None = None,
        part: Part | None = None,
        recovering: bool = False,
    ) -> None:
        process = checked_process(process)
        self.model, self.state = model, ModelState(uncompiled(model))
        self.device = resolve_device(device, process.local_rank)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.job = Job(process, self.device, part, recovering)
        names = [*self.state.parameters, *self.state.buffers]
        self.holders: Holders = whole_on(names, [0])
        self.owned: Mapping[str, Rows] = dict.fromkeys(names)
        # A digest of state that the caller loaded, until the replicas have compared theirs.
        self.loaded: str | None = None
        self._warning: Any = None
        remedy = "Build the same model on every rank."
        with self.starting(), self.call("wrapping a model", self.state.describe(), remedy) as call:
            self.seed: int = call.exchange(randomness.callers_seed())[0]
            self._weights = None if weights is None else Weights(weights, self.state)
            self._supplied = set(filter(self._weights.supplies, names)) if self._weights else set()
            if self._weights:  # a capture needs their values
                self._weights.materialise(self.state.buffers, self.seed, self.device)
            tensors = (*names, *self.state.attributes())
            if empty := [n for n in tensors if self.state[n].is_meta and n not in self._supplied]:
                raise InputError(
                    f"{empty[0]!r} has no data: it is on the meta device. Give Trainer weights= "
                    "for the parameters and buffers of such a model. A model that LoftNN has "
                    "had before lacks the other stages: build it anew."
                )
            call.exchange()

    @property
    def transport(self) -> Transport:
        return self.job.transport

    @property
    def rank(self) -> int:
        """Among the ranks that are there now."""
        return self.transport.rank

    @property
    def world_size(self) -> int:
        return len(self.transport.ranks)

    def from_job(self, plan: Plan) -> Plan:
        """A script's plan, which has the job's numbers for the ranks."""
        global_ranks = list(self.transport.global_ranks)
        if global_ranks == list(range(self.job.process.world_size)):
            return plan
        if others := ranks_of(plan) - set(global_ranks):
            raise PlanError(
                f"The plan uses {format_ranks(others)}, but this site has "
                f"{format_ranks(global_ranks)}. Give each rank the plan of its own site."
            )
        return renumbered(plan, {label: rank for rank, label in enumerate(global_ranks)})

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Leaves the job if the rest of a constructor fails."""
        try:
            yield
        except BaseException as error:
            self.transport.report(error)
            self.close()
            raise

    @contextlib.contextmanager
    def call(
        self, name: str, invariants: dict[str, Any] | None = None, remedy: str = ""
    ) -> Iterator[Call]:
        grad_enabled = torch.is_grad_enabled()
        with (
            self.transport.call(name, invariants, remedy) as call,
            torch.inference_mode(False),
            torch.set_grad_enabled(grad_enabled),
        ):
            yield call

    def place(self, call: Call, holders: Holders) -> None:
        """Moves each tensor to its new holders, and ends the call. Other ranks let go of it."""
        kept = {name: ranks[self.rank] for name, ranks in holders.items() if self.rank in ranks}
        if self._weights:
            self._supply(self._weights, kept)
            self.holders = dict(self.holders)
            for name in self._supplied:  # a whole tensor counts as its first holder has it
                first, rows = next(iter(holders[name].items()))
                self.holders[name] = {first: None} if rows is None else holders[name]
        arrived = fetch(call, self.state, self.holders, holders)
        call.exchange()
        self.hold(holders, arrived)

    def hold(self, holders: Holders, arrived: Mapping[str, Tensor]) -> None:
        """Makes room for what this rank holds from now on, and lets go of the rest."""
        kept = {name: ranks[self.rank] for name, ranks in holders.items() if self.rank in ranks}
        self._weights, self.holders, self.owned = None, holders, kept
        settle(self.state, arrived, kept, self.device)
        self.transport.generation += 1
        if (len(kept) < len(holders) or self.state.slices) and self._warning is None:
            self._warning = self.state.model.register_state_dict_post_hook(_warn_of_gaps)

    def _supply(self, weights: Weights, kept: Mapping[str, range | None]) -> None:
        for name, rows in kept.items():
            if rows is not None and name in self._supplied:
                value = weights.rows_of(name, rows, self.seed, self.device)
                self.state.slices[name] = nn.Parameter(value, False)
        weights.materialise([n for n, rows in kept.items() if rows is None], self.seed, self.device)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(self.state.local_parameters(self.owned).items())

    def state_dict(self, **options: Any) -> dict[str, Any]:
        """This rank's part."""
        entries = self._entries(**options)
        prefix = options.get("prefix", "")
        for name in self._foreign():
            entries.pop(prefix + name, None)
        return dict(entries) if "destination" not in options else entries

    def load_state_dict(self, entries: Mapping[str, Any], strict: bool) -> Any:
        """Takes this rank's part."""
        foreign, known = self._foreign(), self._entries()
        given = {name.removeprefix(_COMPILED_PREFIX): value for name, value in entries.items()}
        given = {name: value for name, value in given.items() if name not in foreign}
        missing = [name for name in known if name not in given and name not in foreign]
        unexpected = [name for name in given if name not in known]
        misshapen = [
            f"{name} is {list(value.shape)} instead of {list(known[name].shape)}"
            for name, value in given.items()
            if isinstance(known.get(name), Tensor) and value.shape != known[name].shape
        ]
        if misshapen or (strict and (missing or unexpected)):
            raise InputError(
                f"The state dict does not fit rank {self.rank}'s part of the model, and nothing "
                f"was loaded. Missing: {missing[:5]}. Unexpected: {unexpected[:5]}. Other shapes: "
                f"{misshapen[:5]}. Give it the whole model's state, or this rank's own."
            )
        before = self._digest()
        result = self.state.model.load_state_dict(given, strict=False)
        result.missing_keys[:] = missing
        if (after := self._digest()) != before:
            self.loaded = after
        return result

    def full_state_dict(self, ranks: Sequence[int] | None = None) -> dict[str, Any]:
        """Every rank calls this. `ranks`, or all, get a copy of the whole state on the CPU."""
        ranks = ranks or self.transport.ranks
        entries, first_name = self._entries(), self.state.first_name
        wanted = whole_on(self.saved_names().values(), ranks)
        with self.call("collecting the whole state") as call:
            tensors = fetch(call, self.state, self.holders, wanted)
            call.exchange()
        if self.rank not in ranks:
            return {}
        for name in wanted:
            tensors[name] = (
                tensors.get(name, self.state[name])
                .detach()
                .to("cpu", copy=True, memory_format=torch.contiguous_format)
            )
        return {
            name: tensors.get(first_name.get(name, ""), value) for name, value in entries.items()
        }

    def saved_names(self) -> dict[str, str]:
        """The tensors of the model's state dict, each with its first name."""
        first_name = self.state.first_name
        return {name: first_name[name] for name in self._entries() if name in first_name}

    def close(self) -> None:
        self.job.leave()
        if self.state.channels_last:  # the caller gets the model back as it was given
            self.state.channels_last = False
            for name in self.state.parameters:
                parameter = self.state[name]
                parameter.data = parameter.data.contiguous()
                if parameter.grad is not None and parameter.dim() == 4:
                    parameter.grad = parameter.grad.contiguous()

    def _entries(self, **options: Any) -> dict[str, Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _PARTIAL)
            entries: dict[str, Any] = self.state.model.state_dict(**options)
        return entries

    def _foreign(self) -> set[str]:
        owned = set(self.owned)
        return {name for name, first in self.state.first_name.items() if first not in owned}

    def _digest(self) -> str:
        return str(randomness.seed_from(*(digest(self.state[name]) for name in self.owned)))


def _warn_of_gaps(_model: nn.Module, entries: dict[str, Any], *_: Any) -> None:
    if any(isinstance(value, Tensor) and value.is_meta for value in entries.values()):
        warnings.warn(
            f"{_PARTIAL}. To save the model, call trainer.state_dict() or net.full_state_dict() "
            "on every rank.",
            stacklevel=3,
        )


def positive_norm(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not value > 0:
        raise InputError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


Loss = Callable[[Any, Any], Any]
