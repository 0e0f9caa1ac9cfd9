"""What the three wrappers have in common."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.accelerator import DeviceLike, resolve_device
from loftnn.comm.job import Job
from loftnn.configuration import ProcessConfiguration, checked_process
from loftnn.errors import InputError
from loftnn.graph.state import ModelState
from loftnn.plan import positive_norm
from loftnn.runtime.clipping import clip
from loftnn.state import state_dicts
from loftnn.state.distributed_model import DistributedModel


def distribute(
    model: nn.Module,
    process: ProcessConfiguration | None,
    device: DeviceLike,
    ranks: Sequence[int] | None = None,
) -> DistributedModel:
    """Checks the arguments that all wrappers take, and joins the job with the model."""
    process, state = checked_process(process), ModelState(model)
    job = Job(process, resolve_device(device, process.local_rank), ranks)
    return DistributedModel(job, state)


class Wrapper(nn.Module):
    """A module whose parameters and state are this rank's part of `module`, by their own names."""

    def __init__(self, model: DistributedModel) -> None:
        super().__init__()
        self.module, self._model = model.state.given, model
        self.training = self.module.training

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        state = self._model.state
        return (
            (f"{prefix}.{name}" if prefix else name, parameter)
            for name, parameter in state.model.named_parameters("", recurse, remove_duplicate)
            if state.first_name.get(name) in self._model.owned
        )

    def state_dict(self, *args: Any, **options: Any) -> Any:
        """This rank's part. It does not communicate."""
        options.update(zip(("destination", "prefix", "keep_vars"), args, strict=False))
        return state_dicts.local_state_dict(self._model, **options)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Takes this rank's part of a whole or partial state. It does not communicate."""
        if assign:
            raise InputError("assign=True would replace the parameters that train. Leave it out.")
        return state_dicts.load_state_dict(self._model, state_dict, strict)

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the whole model's state on the CPU, on every rank. All ranks call this."""
        self._model.state.follow_changes()
        return state_dicts.full_state_dict(self._model)

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips by the norm over all stages, and returns that norm. All ranks call this."""
        norm = self._gradient_norm(max_norm)
        clip(self._model.named_parameters().values(), norm, max_norm)
        return torch.tensor(norm, dtype=torch.float64, device=self._model.job.device)

    def cleanup(self) -> None:
        """Leaves the job. A script that ends without this leaves it cleanly too."""
        self._model.close()

    def _gradient_norm(self, max_norm: float) -> float:
        with self._model.job.sharing_input_errors("clipping"):
            positive_norm(max_norm, "max_norm")
        return self._model.gradient_norm({"max_norm": str(max_norm)})
