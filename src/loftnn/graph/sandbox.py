"""Running a model without its weights, and without leaving a trace on it."""

import contextlib
import copy
import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.graph import randomness, surroundings
from loftnn.graph.methods import routed
from loftnn.graph.state import ModelState

_PLAIN_CONTAINERS = frozenset((dict, OrderedDict, list, set))
_CONSTANTS = frozenset((type(None), bool, int, float, str))
_MOST_SHIFT = 4096  # into its pool, so that two layers of one shape differ


class StandIns:
    """Dummy parameters, which are the same on every rank, whichever real weights it still holds.

    They are views of a few shared pools, so that they cost about as much as the largest layer.
    With `dtype`, all floats have that. `lively` ones carry the inputs' differences further.
    """

    def __init__(
        self,
        state: ModelState,
        device: torch.device,
        dtype: torch.dtype | None = None,
        lively: bool = False,
    ) -> None:
        self.state, self.device, self._dtype, self._lively = state, device, dtype, lively
        sizes: dict[tuple[torch.dtype, int], int] = {}
        for name in state.parameters:
            key = self._pool_key(name)
            sizes[key] = max(sizes.get(key, 0), state[name].numel() + lively * _MOST_SHIFT)
        self._pools = {key: _new_pool(*key, size, lively).to(device) for key, size in sizes.items()}

    def tensors(self) -> dict[str, Tensor]:
        """Stand-ins for the parameters, and copies of the model's other tensors, by name."""
        state, tensors = self.state, dict[str, Tensor]()
        for number, name in enumerate(state.parameters):
            real, shift = state[name], self._lively * (16 * number % _MOST_SHIFT)
            data = self._pools[self._pool_key(name)][shift : shift + real.numel()]
            strides = state.laid_out(torch.empty(real.shape, device="meta")).stride()
            data = data.as_strided(real.shape, strides).data
            tensors[name] = nn.Parameter(data, data.is_floating_point() or data.is_complex())
        for name in (*state.buffers, *state.attributes()):
            real = state[name].detach()
            device = self.device if real.is_meta or name in state.first_name else real.device
            tensors[name] = (
                torch.zeros_like(real, device=device, dtype=self._dtype_of(real))
                if real.is_meta
                else real.to(device, self._dtype_of(real), copy=True)
            )
        return tensors

    def _dtype_of(self, real: Tensor) -> torch.dtype:
        return self._dtype if self._dtype and real.is_floating_point() else real.dtype

    def _pool_key(self, name: str) -> tuple[torch.dtype, int]:
        """A parameter's dtype, and how often to halve its values to keep the activations' scale."""
        real = self.state[name]
        if real.dim() < 2:
            return self._dtype_of(real), 5 * (self._lively and "bias" in name)
        halvings = 1 + math.ceil(math.log(max(math.prod(real.shape[1:]), 1), 4))
        return self._dtype_of(real), halvings

    @contextlib.contextmanager
    def installed(self, keep_frozen: bool = False) -> Iterator[dict[str, Tensor]]:
        """Makes the model run on the stand-ins, with gradients on and a fixed random stream.

        All need gradients, unless `keep_frozen` leaves the frozen parameters frozen.
        """
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.compiler.set_stance("force_eager"),
            randomness.protected(self.device),
        ):
            tensors = self.tensors()
            for name in self.state.parameters if keep_frozen else ():
                tensors[name].requires_grad_(self.state[name].requires_grad)
            with (
                surroundings.restored(self.state),
                surroundings.without_collectives(),
                substituted(self.state, tensors),
            ):
                randomness.reseed(0, self.device)
                yield tensors


def _new_pool(dtype: torch.dtype, halvings: int, size: int, lively: bool) -> Tensor:
    generator = torch.Generator().manual_seed(halvings)
    pattern = torch.rand(
        min(size, 65537) or 1, generator=generator, dtype=torch.float32, device="cpu"
    )
    pattern = (pattern - 0.5) * 4 / 2**halvings if halvings else 0.25 + pattern / 2
    pattern = 2 * pattern if lively else pattern
    return pattern.to(dtype).repeat(-(-size // len(pattern)))


@contextlib.contextmanager
def substituted(state: ModelState, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Swaps `tensors` into the model by name, and restores every module afterwards.

    That covers their containers and generators too. So hooks that are added, and attributes that
    are set, are gone afterwards.
    """
    others: dict[int, Any] = {id(state[name]): tensor for name, tensor in tensors.items()}

    empty: list[Any] = []

    def stand_in(value: Any) -> Any:
        if id(value) not in others and isinstance(value, (dict, list, set)):
            copied = others[id(value)] = copy.copy(value)
            if isinstance(copied, (dict, list)):
                for key in list(copied) if isinstance(copied, dict) else range(len(copied)):
                    if isinstance(copied[key], Tensor):
                        copied[key] = others.get(id(copied[key]), copied[key])
        elif id(value) not in others and isinstance(value, randomness.GENERATORS):
            others[id(value)] = copy.deepcopy(value)
        return others.get(id(value), value)

    originals = {module: dict(vars(module)) for module in (*state.modules.values(), *state.methods)}
    try:
        for module, attributes in originals.items():
            for key, value in attributes.items():
                if type(value) in _PLAIN_CONTAINERS and not value:  # most are, and copying is slow
                    empty.append(value)
                elif type(value) not in _CONSTANTS:
                    vars(module)[key] = stand_in(value)
        with routed(state.methods):
            yield
    finally:
        for module, attributes in originals.items():
            vars(module).clear()
            vars(module).update(attributes)
        for container in empty:
            container.clear()
