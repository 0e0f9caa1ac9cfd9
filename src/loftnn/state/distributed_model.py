"""A model whose tensors are spread over the ranks of a job, and placing them anew."""

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from loftnn import process_memory
from loftnn.comm.call import Call
from loftnn.comm.consistency import Invariants
from loftnn.comm.job import Job
from loftnn.errors import InputError
from loftnn.graph import quantized, randomness
from loftnn.graph.state import ModelState
from loftnn.host import library_version
from loftnn.progress_bar import progress
from loftnn.runtime.clipping import squared_norm
from loftnn.runtime.ownership import Holders, Rows, whole_on
from loftnn.state.absent import mark_absent
from loftnn.state.transfer import fetch
from loftnn.state.weights import Weights, WeightsLike

PARTIAL_WARNING = "This state dict lacks the weights that other ranks hold"


class DistributedModel:
    """Knows which ranks hold each tensor of a model. Every rank of the job makes one.

    Rank 0's values count until the first `place`, and so does its `seed`, which follows from the
    script's. `owned` has the rows of each tensor that this rank holds.
    """

    def __init__(self, job: Job, state: ModelState, weights: WeightsLike | None = None) -> None:
        self.job, self.state = job, state
        # A digest of state that the script loaded, until the replicas have compared theirs.
        self.loaded: str | None = None
        self.has_followers = False  # whether some ranks do not run the script
        self._warning: Any = None
        for module in state.modules.values():
            # transformers picks kernels in `train` and `eval` for the device of the first
            # parameter, which may be another rank's. This is how it is told of offloaded ones.
            if hasattr(type(module), "kernels_mode"):
                vars(module)["_kernels_device"] = job.device
        facts, remedy = state.describe(), "Build the same model on every rank."
        if job.is_secured:  # as `loftnn join` does for the commands that it knows
            facts = _library_versions(state) | facts
            remedy = "Build the same model, with the same versions, on every rank."
        with self.starting(), job.call("wrapping a model", facts, remedy) as call:
            self.seed: int = call.exchange(randomness.callers_seed())[0]
            self._weights = (
                None if weights is None else Weights(weights, state, call, job.rejoining)
            )
            names = state.names  # the weights may have untied some
            self.holders: Holders = whole_on(names, [0])
            self.owned: Mapping[str, Rows] = dict.fromkeys(names)
            self._supplied = set(filter(self._weights.supplies, names)) if self._weights else set()
            if self._weights:  # a capture needs their values
                self._weights.supply(call, dict.fromkeys(state.buffers), self.seed)
            tensors = (*names, *state.attributes())
            if empty := [n for n in tensors if state[n].is_meta and n not in self._supplied]:
                raise InputError(
                    f"{empty[0]!r} has no data: it is on the meta device. Give Trainer weights= "
                    "for the parameters and buffers of such a model. A model that LoftNN has "
                    "had before lacks the other stages: build it anew."
                )
            call.exchange()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Surrounds the rest of a constructor. If that fails, this rank says why and leaves."""
        try:
            with self.job.errors_end_job():
                yield
        except BaseException:
            self.close()
            raise

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters, or slices of them, that this rank holds."""
        return self.state.local_parameters(self.owned)

    def gradient_norm(self, invariants: Invariants | None = None) -> float:
        """Every rank calls this, and gets the norm of `.grad` over all stages."""
        with self.job.call("clipping", invariants) as call:
            named = self.named_parameters().items()
            counted = [p for name, p in named if min(self.holders[name]) == call.rank]
            return math.sqrt(sum(call.exchange(squared_norm(counted))))

    def pretrained_value(self, name: str) -> Tensor | None:
        """The value that `weights` gave a tensor, if this rank can read the files."""
        return self._weights.value(name) if self._weights else None

    def place(self, holders: Holders, keep: Collection[str] = ()) -> None:
        """Every rank calls this. Each tensor moves to its new holders, and is freed elsewhere.

        This rank's own copies of `keep` stay as they are.
        """
        with self.job.call("placing the weights") as call:
            if self._weights and self._supplied:
                self._supply(call, self._weights, holders, keep)
            with progress("Placing the weights"):
                arrived = fetch(call, self.state, self.holders, holders)
            call.exchange()
            self.hold(holders, arrived, keep)

    @torch.no_grad()
    def hold(
        self, holders: Holders, arrived: Mapping[str, Tensor], keep: Collection[str] = ()
    ) -> None:
        """Puts this rank's new part on its device, with the values that arrived. Frees the rest."""
        state, device = self.state, self.job.device
        self._supplied, self.holders, self.owned = set(), holders, self._own_part(holders)
        slices = {}
        for name, rows in self.owned.items():
            if rows is not None:
                empty = torch.empty_like(state[name][:0], device=device)
                data = arrived.get(name, state.slices.get(name, empty) if rows else empty)
                slices[name] = nn.Parameter(data.to(device), state[name].requires_grad)
        state.slices = slices
        for name in state.parameters:
            needed = name in keep or (name in self.owned and name not in slices)
            if not (needed or state[name].is_meta):
                state.replace(name, torch.empty_like(state[name], device="meta"))
            if not needed:
                mark_absent(state[name], name, self.has_followers)
        for name in (name for name in (*self.owned, *state.buffers) if name not in slices):
            state.materialise(name, device)
            if name in arrived:
                state[name].copy_(arrived[name])
        if len(self.owned) < len(holders):
            _leave_files(state)
        self.job.transport.generation += 1
        if (len(self.owned) < len(holders) or slices) and self._warning is None:
            self._warning = state.model.register_state_dict_post_hook(_warn_of_gaps)

    def close(self) -> None:
        """Leaves the job, and gives the script its model back in the layout that it had."""
        self.job.leave()
        quantized.restore(self.state.model)
        if self.state.channels_last:
            self.state.channels_last = False
            for parameter in self.state.weights():
                parameter.data = parameter.data.contiguous()
                if parameter.grad is not None and parameter.dim() == 4:
                    parameter.grad = parameter.grad.contiguous()

    def _own_part(self, holders: Holders) -> dict[str, Rows]:
        rank = self.job.rank
        return {name: ranks[rank] for name, ranks in holders.items() if rank in ranks}

    def _supply(
        self, call: Call, weights: Weights, holders: Holders, keep: Collection[str]
    ) -> None:
        """Gives this rank's part its first values, and the tied weights that it borrows."""
        wanted = dict.fromkeys(keep) | self._own_part(holders)
        parameters = {name: wanted[name] for name in self.state.parameters if name in wanted}
        weights.supply(call, parameters, self.seed)
        self.holders = dict(self.holders)
        for name in self._supplied:  # a whole tensor counts as its first holder has it
            first, rows = next(iter(holders[name].items()))
            self.holders[name] = {first: None} if rows is None else holders[name]


def _library_versions(state: ModelState) -> dict[str, str]:
    """The versions of the packages that the model's classes come from. Torch's may differ."""
    names = {type(module).__module__.partition(".")[0] for module in state.modules.values()}
    found = {name: library_version(name) for name in sorted(names - {"torch"})}
    return {f"the version of {name}": version for name, version in found.items() if version}


def _leave_files(state: ModelState) -> None:
    """Copies tensors out of mapped files, since one would keep all that was read of its file."""
    tensors = [state[name] for name in state.names]
    mappings = process_memory.mappings_of(tensors)
    mapped = [tensor for tensor, mapping in zip(tensors, mappings, strict=True) if mapping]
    starts = Counter(tensor.data_ptr() for tensor in mapped)
    for tensor in mapped:
        if starts[tensor.data_ptr()] == 1:  # a copy would untie the others
            tensor.data = tensor.data.clone()


def _warn_of_gaps(_model: nn.Module, entries: dict[str, Any], *_: Any) -> None:
    if any(isinstance(value, Tensor) and value.is_meta for value in entries.values()):
        warnings.warn(
            f"{PARTIAL_WARNING}. To save the model, call trainer.state_dict() or "
            "net.full_state_dict() on every rank.",
            stacklevel=3,
        )
