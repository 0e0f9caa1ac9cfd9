"""Running an initialiser on some tensors of a model on meta, whatever the others are."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from loftnn.errors import InputError
from loftnn.graph import randomness
from loftnn.graph.state import ModelState
from loftnn.net.packing import digest
from loftnn.state.pretrained import plain_name


def initialise(
    state: ModelState,
    fresh: Sequence[str],
    initialiser: Callable[[nn.Module], Any],
    seed: int,
    device: torch.device,
    is_scripts: bool,
) -> None:
    """Gives those tensors values. A script's initialiser sees all modules, and any other theirs."""
    # What has its values already is out of the initialiser's reach meanwhile.
    aside = {name: state[name].data for name in state.names if not state[name].is_meta}
    for name, value in aside.items():
        state.replace(name, value.to("meta"))
    for name in fresh:
        state.replace(name, _blank(state[name]))
    paths = {
        ".".join(name.split(".")[:end]) for name in fresh for end in range(name.count(".") + 1)
    }
    # peft's copy of a head starts equal to the head.
    streams = _OwnStreams({state[name].data_ptr(): plain_name(name) for name in fresh}, device)

    def visit(module: nn.Module) -> None:
        if is_scripts or state.module_names[module] in paths:
            streams.start(randomness.seed_from(seed, plain_name(state.module_names[module])))
            with streams:
                initialiser(module)

    try:
        with torch.no_grad(), randomness.protected(device):
            state.model.apply(visit)
    finally:
        for name, value in aside.items():
            state.replace(name, value)
    for name in fresh:
        tensor = state[name]
        if tensor.isnan().any() or (
            tensor.numel()
            and not tensor.is_floating_point()
            and digest(tensor) == digest(_blank(tensor))
        ):
            remedy = "It is not saved with a model, so give it a real tensor after building."
            if is_scripts:
                remedy = "Make the initialiser set every parameter and buffer."
            raise InputError(f"weights gives {name!r} no value. {remedy}")


def _blank(like: Tensor) -> Tensor:
    """A tensor filled with values that no initialiser leaves."""
    if like.is_floating_point():
        return torch.full_like(like, torch.nan, device="cpu")
    blank = torch.empty(like.shape, dtype=like.dtype, device="cpu")
    blank.view(-1).view(torch.uint8).fill_(0xA5)
    return blank


class _OwnStreams(TorchFunctionMode):
    """Gives each real tensor a random stream of its own. `names` has them by address.

    Filling a tensor on meta draws nothing, so filling a real one must not move the stream that
    the others draw from.
    """

    def __init__(self, names: Mapping[int, str], device: torch.device) -> None:
        super().__init__()
        self._names, self._device = names, device

    def start(self, seed: int) -> None:
        self._seed = seed
        self._counts: dict[str, int] = {}
        randomness.reseed(seed, self._device)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        real = first is not None and first.layout == torch.strided and not first.is_meta
        if not (name := real and self._names.get(first.untyped_storage().data_ptr())):  # type: ignore[union-attr]
            return func(*args, **kwargs)
        count = self._counts[name] = self._counts.get(name, 0) + 1
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(randomness.seed_from(self._seed, name, count))
            return func(*args, **kwargs)
