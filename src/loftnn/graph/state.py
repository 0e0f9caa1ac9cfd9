"""A model's tensors by name, with tied ones counted once."""

import contextlib
import hashlib
import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from loftnn.errors import InputError
from loftnn.graph.inputs import is_plain
from loftnn.graph.methods import Method
from loftnn.graph.quantized import SCALES
from loftnn.units import dtype_name

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_TORCH_S_OWN = vars(nn.Module()).keys()


def settings_of(module: nn.Module) -> dict[str, Hashable]:
    """A module's own attributes that a graph treats as constant. A tensor counts by its form."""
    found: dict[str, Hashable] = {}
    for name, value in vars(module).items():
        if name in _TORCH_S_OWN:
            continue
        if is_plain(value) or (isinstance(value, (tuple, list)) and all(map(is_plain, value))):
            found[name] = repr(value)
        elif isinstance(value, Tensor):
            found[name] = value.shape, value.dtype
    return found


def _compiler_of(model: nn.Module) -> Callable[[Any], Any] | None:
    """What compiles a function with the options that the model was compiled with, if it was."""
    if compiled_in_place := model._compiled_call_impl:  # by `model.compile()`
        return inspect.getclosurevars(compiled_in_place).nonlocals.get("self", torch.compile)  # type: ignore[no-any-return]
    return vars(model).get("dynamo_ctx")


class ModelState:
    """Looks up a model's parameters and buffers, each by the first name that it has.

    `given` is the script's model. `model` is the same, without a `torch.compile` wrapper.
    """

    # The `id` of each module and parameter as they were last seen, in order and by name.
    _parts: list[int]
    _identities: dict[str, int]

    def __init__(self, given: nn.Module) -> None:
        if not isinstance(given, nn.Module):
            raise InputError(f"model must be a torch.nn.Module, not {type(given).__name__}.")
        self.given = given
        self.model = model = dict(given.named_children()).get("_orig_mod", given)
        self.compile = _compiler_of(given)
        self.channels_last = False  # how parameters with four dimensions are to be stored
        self.methods: list[Method] = []  # that a capture may leave eager by themselves
        self.surroundings: list[Any] | None = None  # see `surroundings.restored`
        self.changes = 0  # how often the script has replaced modules
        self.slices: dict[str, nn.Parameter] = {}  # this rank's rows of sharded parameters
        self.modules: dict[str, nn.Module] = dict(model.named_modules())
        self.module_names = {module: name for name, module in self.modules.items()}
        self.has_norm = any(isinstance(module, BATCH_NORMS) for module in self.modules.values())
        self._find_tensors()

    def follow_changes(self, unable: str | None = None) -> bool:
        """Takes note of modules that the script has replaced, and tells whether there were any.

        It raises if parameters are new, or if it is `unable` to follow for that reason.
        """
        if self._parts == self._list_parts():
            return False
        now = dict(self.model.named_parameters(remove_duplicate=False))
        known = {name for name, first in self.first_name.items() if first in self._identities}
        buffers = {name for name, _ in self.model.named_buffers(remove_duplicate=False)}
        changed = (known ^ now.keys()) | (self.first_name.keys() - known - buffers)
        changed = changed or {n for n in now if id(now[n]) != self._identities[self.first_name[n]]}
        if changed:
            raise InputError(
                f"The script has added, replaced or removed {min(changed)!r} since LoftNN got the "
                "model, and training would lose that. Change the model first, and then build the "
                "Trainer or the wrapper. To go on from this one, take its state dict along."
            )
        if unable:
            raise InputError(
                f"The script has replaced a module since LoftNN got the model, but {unable}. "
                "Change the model first, and then build the Trainer."
            )
        self.changes += 1
        self.modules, self.surroundings = dict(self.model.named_modules()), None
        self.module_names |= {module: name for name, module in self.modules.items()}
        self.has_norm = any(isinstance(module, BATCH_NORMS) for module in self.modules.values())
        self._parts = self._list_parts()
        return True

    def _list_parts(self) -> list[int]:
        tables = (t for m in self.modules.values() for t in (m._modules, m._parameters))
        return [id(part) for table in tables for part in table.values()]

    def _note_parts(self) -> None:
        self._parts = self._list_parts()
        self._identities = {name: id(self[name]) for name in self.parameters}

    def untie(self, names: Iterable[str]) -> None:
        """Gives those names one new parameter on meta, in the place of the one that they share."""
        new = None
        for name in names:
            if new is None:
                new = nn.Parameter(self[name].to("meta").clone(), self[name].requires_grad)
            path, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(path), attribute, new)
        self._find_tensors()

    def _find_tensors(self) -> None:
        model = self.model
        self.first_name: dict[str, str] = {}
        self._slots: dict[str, list[tuple[nn.Module, str]]] = {}
        self._registered: dict[nn.Module, list[str]] = {}
        self.parameters = self._register(dict(model.named_parameters(remove_duplicate=False)))
        self.buffers = self._register(dict(model.named_buffers(remove_duplicate=False)))
        self.names = [*self.parameters, *self.buffers]
        self._note_parts()

    def weights(self) -> list[Tensor]:
        """The parameters themselves, in the order of `parameters`."""
        return [self[name] for name in self.parameters]

    def train_modes(self) -> list[bool]:
        """For each module, whether it is in train mode."""
        return [module.training for module in self.modules.values()]

    def _register(self, tensors: dict[str, Tensor]) -> list[str]:
        firsts: dict[int, str] = {}
        for name, tensor in tensors.items():
            if nn.parameter.is_lazy(tensor):
                raise InputError(
                    f"{name} belongs to a lazy module and has no shape yet. "
                    "Run one forward pass before you give the model to LoftNN."
                )
            first = self.first_name[name] = firsts.setdefault(id(tensor), name)
            path, _, attribute = name.rpartition(".")
            module = self.model.get_submodule(path)
            self._slots.setdefault(first, []).append((module, attribute))
            self._registered.setdefault(module, []).append(first)
        return list(firsts.values())

    def __getitem__(self, name: str) -> Tensor:
        """The parameter, buffer or plain tensor attribute that has this name now."""
        path, _, attribute = name.rpartition(".")
        # `modules` has a module that is used twice under its first name only.
        module = self.modules[path] if path in self.modules else self.model.get_submodule(path)
        tensor: Tensor = getattr(module, attribute)
        return tensor

    def local(self, name: str) -> Tensor:
        """This rank's slice of a parameter, if it has one. It is frozen when the whole is."""
        if name not in self.slices:
            return self[name]
        return self.slices[name].requires_grad_(self[name].requires_grad)

    def local_parameters(self, names: Iterable[str]) -> dict[str, nn.Parameter]:
        found = ((name, self.local(name)) for name in names)
        return {name: tensor for name, tensor in found if isinstance(tensor, nn.Parameter)}

    def write(self, name: str, value: Tensor) -> None:
        """Overwrites this rank's part of a tensor. A graph that saved it can still run backward."""
        if self.local(name).shape == value.shape:
            self.local(name).data.copy_(value)
        else:  # a buffer can grow
            self.replace(name, value.to(self[name].device, copy=True))

    def laid_out(self, data: Tensor) -> Tensor:
        """The data of a parameter, as it is to be stored."""
        if self.channels_last and data.dim() == 4:
            return data.to(memory_format=torch.channels_last)
        return data

    def attributes(self) -> list[str]:
        """The names of tensors that modules keep without registering them."""
        return [
            f"{path}.{attribute}".removeprefix(".")
            for path, module in self.modules.items()
            for attribute, value in vars(module).items()
            if isinstance(value, Tensor)
        ]

    def within(self, module: nn.Module) -> list[str]:
        """The names of the tensors of a module and its descendants, those of `attributes` too."""
        names = []
        for inner in module.modules():
            plain = (name for name, value in vars(inner).items() if isinstance(value, Tensor))
            for name in plain:
                names.append(f"{self.module_names[inner]}.{name}".removeprefix("."))
            names += self._registered.get(inner, ())
        return list(dict.fromkeys(names))

    def replace(self, name: str, data: Tensor) -> None:
        """Gives a parameter or buffer other data, on any device. A parameter stays one object."""
        old = self[name]
        if isinstance(old, nn.Parameter):
            if old.is_meta == data.is_meta:
                old.data = data
                return
            data = nn.Parameter(data, old.requires_grad)
            vars(data).update(vars(old))
            hooks, old.grad = {kind: getattr(old, kind) for kind in GRADIENT_HOOKS}, None
            with contextlib.suppress(RuntimeError):  # an old autograd graph may refer to its data
                torch.utils.swap_tensors(old, data)
                data = old
            for kind in filter(hooks.get, GRADIENT_HOOKS):
                setattr(data, kind, hooks[kind])
            if data is old:
                return
        for module, attribute in self._slots[name]:
            setattr(module, attribute, data)
        if name in self._identities:
            self._note_parts()

    def materialise(self, name: str, device: torch.device) -> None:
        """Puts a tensor on `device`, in the layout for storing it. One on meta becomes zeros."""
        tensor = self[name]
        if tensor.is_meta:
            self.replace(name, torch.zeros_like(tensor, device=device))
        elif tensor.device != device:
            tensor.grad = None
            self.replace(name, tensor.detach().to(device))
        if (
            isinstance(tensor, nn.Parameter)
            and (data := self.laid_out(self[name].data)).stride() != self[name].stride()
        ):
            self[name].grad = None
            self.replace(name, data)

    def fingerprint(self) -> str:
        """A short text that names the modules and the shapes, which a plan is made for."""
        shapes = [(name, list(self[name].shape)) for name in self.first_name if SCALES not in name]
        classes = [(name, type(module).__name__) for name, module in self.modules.items()]
        digest = hashlib.sha256(repr((shapes, classes)).encode()).hexdigest()[:12]
        size = sum(self[name].numel() for name in self.parameters if SCALES not in name)
        return f"{type(self.model).__name__} with {size:,} parameters ({digest})"

    def describe(self) -> dict[str, str]:
        """What two ranks must agree on to have the same model."""
        facts = {}
        for name, first in self.first_name.items():
            tensor = self[first]
            fact = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
            facts[repr(name)] = fact if first == name else f"tied to {first!r}"
        for name, module in self.modules.items():
            facts[f"module {name!r}" if name else "the model's class"] = type(module).__name__
        return facts
