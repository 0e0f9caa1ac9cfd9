"""What the three wrappers have in common."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.engine.session import Session, positive_norm
from loftnn.errors import InputError
from loftnn.runtime.transaction import clip, squared_norm


class Wrapper(nn.Module):
    """Its parameters and state are this rank's part of `module`, under their own names."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.module = session.model
        self.training = session.model.training
        self._session = session

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        state, owned = self._session.state, set(self._session.owned)
        return (
            (f"{prefix}.{name}" if prefix else name, parameter)
            for name, parameter in state.model.named_parameters("", recurse, remove_duplicate)
            if state.first_name.get(name) in owned
        )

    def state_dict(self, *args: Any, **options: Any) -> Any:
        """This rank's part. It does not communicate."""
        options.update(zip(("destination", "prefix", "keep_vars"), args, strict=False))
        return self._session.state_dict(**options)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Takes this rank's part of a whole or partial state. It does not communicate."""
        if assign:
            raise InputError("assign=True would replace the parameters that train. Leave it out.")
        return self._session.load_state_dict(state_dict, strict)

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the whole model's state on the CPU, on every rank. All ranks call this."""
        return self._session.full_state_dict()

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips by the norm over all stages, and returns that norm. All ranks call this."""
        session = self._session
        invariants = {"max_norm": str(max_norm)}
        with session.call("clipping", invariants, "Pass the same on every rank.") as call:
            limit = positive_norm(max_norm, "max_norm")
            named = dict(session.named_parameters())
            counted = [p for name, p in named.items() if min(session.holders[name]) == session.rank]
            norm = math.sqrt(sum(call.exchange(squared_norm(counted))))
        clip(list(named.values()), norm, limit)
        return torch.tensor(norm, dtype=torch.float64, device=session.device)

    def cleanup(self) -> None:
        """Leaves the job. A script that ends without this leaves it cleanly too."""
        self._session.close()
