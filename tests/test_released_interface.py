"""Every public name, signature and flag of a release still works.

Each fixtures/interface-*.json lists a release. To add one, run this with that release installed:

    python tests/test_released_interface.py > tests/fixtures/interface-REVISION.json
"""

import dis
import enum
import importlib
import inspect
import json
import pkgutil
import sys
import typing
from pathlib import Path

import pytest
import typer

import loftnn
from loftnn.cli.main import app
from loftnn.recipes.gpt import SIZES

RELEASES = sorted(Path(__file__).with_name("fixtures").glob("interface-*.json"))

# All of `__all__` is public in these. So is what the README, the docs and the examples name.
MODULES = ["loftnn", "loftnn.strategies", "loftnn.tools.plot", "loftnn.worker_utils"]
NAMES = [
    "loftnn.__version__",
    "loftnn.configuration.HybridPipelinePlanningAlgorithm",
    "loftnn.errors.CaptureError",
    "loftnn.errors.CheckpointError",
    "loftnn.errors.InputError",
    "loftnn.errors.LoftError",
    "loftnn.errors.NoCheckpointError",
    "loftnn.errors.PeerLostError",
    "loftnn.errors.PlanError",
    "loftnn.errors.RankFailedError",
    "loftnn.recipes.gpt.GPT",
    "loftnn.recipes.idx.find_idx",
    "loftnn.recipes.idx.read_split",
    "loftnn.types.Device",
    "loftnn.types.Worker",
]
INSTANCE_ATTRIBUTES = {
    "DataParallel": ["module", "require_backward_grad_sync"],
    "HybridPipelineParallel": ["module"],
    "ParallelContext": ["data", "mesh", "pipeline", "process", "tensor"],
    "PipelineParallel": ["module"],
}


def interface():
    """Maps each public name to its parameters if it can be called, and else to a description."""
    names = NAMES + [f"{m}.{name}" for m in MODULES for name in importlib.import_module(m).__all__]
    public = {name: pkgutil.resolve_name(name) for name in names}
    found = {f"loftnn.recipes.gpt.SIZES[{key!r}]": repr(size) for key, size in SIZES.items()}
    for name, value in public.items():
        found[name] = describe(value)
        if inspect.isclass(value):
            found |= members(name, value) | bases(name, value, public.values())
    # Callers get instances of these, but neither import nor build them.
    found |= members("the trace", item_type(loftnn.Trainer.tracing))
    found |= members("a layer", item_type(loftnn.layers))
    found |= members("an axis", sys.modules[loftnn.ParallelContext.__module__].Axis)
    return dict(sorted((found | commands("loftnn", typer.main.get_command(app))).items()))


def item_type(function):
    return typing.get_args(typing.get_type_hints(function)["return"])[0]


def describe(value):
    if isinstance(value, enum.Enum):
        return repr(value.value)
    if inspect.isclass(value) and issubclass(value, (enum.Enum, Exception)):
        return "class"
    return parameters(value) if callable(value) else "attribute"


def parameters(function):
    """Each as Python writes it without its annotation, and with the markers "/" and "*"."""
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    texts = [str(p.replace(annotation=p.empty)) for p in listed]
    kinds = [p.kind.name for p in listed]
    if "KEYWORD_ONLY" in kinds and "VAR_POSITIONAL" not in kinds:
        texts.insert(kinds.index("KEYWORD_ONLY"), "*")
    if "POSITIONAL_ONLY" in kinds:
        texts.insert(kinds.count("POSITIONAL_ONLY"), "/")
    return texts


def members(name, cls):
    """A class's public methods, properties, fields and documented attributes, but not torch's."""
    own = [base for base in cls.__mro__ if base.__module__.split(".")[0] in ("loftnn", __name__)]
    assigned = {
        instruction.argval
        for base in own
        for method in filter(inspect.isfunction, vars(base).values())
        for instruction in dis.get_instructions(method)
        if instruction.opname == "STORE_ATTR"
    }
    keys = {key for base in own for key in (*vars(base), *inspect.get_annotations(base))}
    keys |= {*getattr(cls, "__members__", ())}
    keys |= assigned.intersection(INSTANCE_ATTRIBUTES.get(cls.__name__, ()))
    return {
        f"{name}.{key}": "method" if key.startswith("_") else describe(getattr(cls, key, None))
        for key in keys
        if not key.startswith("_") or key in ("__enter__", "__exit__")
    }


def bases(name, cls, public):
    """The base classes that an `except` or an `isinstance` may rely on."""
    known = {"Exception", "Module", "ValueError", "str"}
    return {
        f"{name} derives from {base.__name__}": "base"
        for base in cls.__mro__[1:]
        if base in public or base.__name__ in known
    }


def commands(name, command):
    """A command's arguments count as positional-only parameters, and its flags as keywords."""
    arguments, flags, found = [], [], {}
    hints = typing.get_type_hints(inspect.unwrap(command.callback))
    for parameter in command.params:
        default = "" if parameter.required else f"={parameter.default!r}"
        for word in (*parameter.opts, *parameter.secondary_opts):
            (flags if word.startswith("-") else arguments).append(word + default)
            takes = choices(hints.get(parameter.name))
            takes += ["no value"] * getattr(parameter, "is_flag", False)
            takes += ["several values"] * (parameter.multiple or parameter.nargs < 0)
            found |= {f"$ {name} {word} takes {what}": "choice" for what in takes}
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(f"{name} {word}", inner)
    return {f"$ {name}": [*arguments, "/", "*", *flags], **found}


def choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for part in typing.get_args(hint) for choice in choices(part)]


def breaks(released, current):
    """The ways in which code written for `released` could fail on `current`."""
    for name, old in released.items():
        if name not in current:
            yield f"{name} is gone"
        elif isinstance(old, list) and isinstance(current[name], list):
            yield from (f"{name}: {problem}" for problem in parameter_breaks(old, current[name]))
        elif old != current[name]:
            yield f"{name} was {old}, and is {current[name]}"


def parameter_breaks(released, current):
    (old, old_stars), (new, new_stars) = parsed(released), parsed(current)
    yield from (f"{stars}arguments are gone" for stars in sorted(old_stars - new_stars))
    by_position = {p.position: p.name for p in new.values() if p.position is not None}
    for was in old.values():
        now = new.pop(was.name if was.by_name else by_position.get(was.position), None)
        if now is None or (was.by_name and not now.by_name):
            yield f"{was.name} is gone"
        elif was.position not in (None, now.position):
            yield f"{was.name} has moved"
        elif was.default not in (None, now.default):
            yield f"{was.name} has lost its default, {was.default}"
    for added in new.values():
        if added.default is None:
            yield f"{added.name} is new and required"
        elif added.position is not None and "*" in old_stars:
            yield f"{added.name} takes one of the *arguments"


class Parameter(typing.NamedTuple):
    name: str
    default: str | None
    position: int | None
    by_name: bool


def parsed(texts):
    """The parameters by name, and "*" and "**" if it takes those."""
    found, stars, positional = {}, set(), True
    for index, text in enumerate(texts):
        name, _, default = text.partition("=")
        if name.startswith("*"):
            positional = False
            stars |= {"*" * name.count("*")} if name != "*" else set()
        elif name != "/":
            position = len(found) if positional else None
            found[name] = Parameter(name, default or None, position, "/" not in texts[index:])
    return found, stars


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_nothing_that_a_release_made_public_has_gone_or_changed(release):
    assert list(breaks(json.loads(release.read_text()), interface())) == []


def test_there_is_a_release_to_compare_with():
    assert RELEASES


def function_breaks(old, new):
    return list(parameter_breaks(parameters(old), parameters(new)))


@pytest.mark.parametrize(
    "new",
    [
        lambda a, b=1, *, c=2: None,
        lambda a, b=1, more=0, *, c=2: None,
        lambda a, b=1, *, more=0, c=2: None,
        lambda a, b=1, c=2: None,
        lambda a=0, b=1, *more, c=2, **options: None,
    ],
)
def test_a_signature_may_accept_more(new):
    assert function_breaks(lambda a, b=1, *, c=2: None, new) == []


@pytest.mark.parametrize(
    ("new", "problem"),
    [
        (lambda a, b=1: None, "c is gone"),
        (lambda a, renamed=1, *, c=2: None, "b is gone"),
        (lambda a, /, b=1, *, c=2: None, "a is gone"),
        (lambda a, more=0, b=1, *, c=2: None, "b has moved"),
        (lambda a, *, b=1, c=2: None, "b has moved"),
        (lambda a, b=5, *, c=2: None, "b has lost its default, 1"),
        (lambda a, b=1, *, c: None, "c has lost its default, 2"),
        (lambda a, b=1, *, c=2, more: None, "more is new and required"),
    ],
)
def test_a_signature_that_breaks_a_call_is_found(new, problem):
    assert function_breaks(lambda a, b=1, *, c=2: None, new) == [problem]


def test_variable_arguments_must_stay_but_may_be_renamed():
    def old(*inputs, **options): ...

    assert function_breaks(old, lambda *args, **kwargs: None) == []
    assert function_breaks(old, lambda *inputs: None) == ["**arguments are gone"]
    assert function_breaks(old, lambda first=0, *inputs, **options: None) == [
        "first takes one of the *arguments"
    ]


def test_a_class_may_gain_members_but_neither_lose_one_nor_change_its_kind():
    class Old:
        size: int

        def close(self): ...

    class Larger(Old):
        @property
        def size(self): ...

        def open(self): ...

    class Broken:
        def size(self): ...

    assert list(breaks(members("C", Old), members("C", Larger))) == []
    assert sorted(breaks(members("C", Old), members("C", Broken))) == [
        "C.close is gone",
        "C.size was attribute, and is []",
    ]


def test_a_command_may_gain_flags_and_choices_but_lose_none():
    def listed(function):
        (made_up := typer.Typer(add_completion=False)).command()(function)
        return commands("run", typer.main.get_command(made_up))

    def old(file: str, steps: int = 1, mode: typing.Literal["a", "b"] = "a"): ...
    def larger(path: str, mode: typing.Literal["a", "b", "c"] = "a", steps: int = 1, seed=0): ...
    def broken(file: str, other: str, mode: typing.Literal["b"] = "b"): ...

    assert list(breaks(listed(old), listed(larger))) == []
    assert list(breaks(listed(old), listed(broken))) == [
        "$ run: --steps is gone",
        "$ run: --mode has lost its default, 'a'",
        "$ run: other is new and required",
        "$ run --mode takes a is gone",
    ]


if __name__ == "__main__":
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in interface().items())
    print("{\n" + ",\n".join(lines) + "\n}")
