"""An optimizer's options and its scheduler's state, carried to groups that another plan forms.

A parameter travels with a record of its group. So it does not matter which parameters share a
rank, nor how many groups they make there.
"""

import functools
import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from loftnn.errors import CheckpointError, InputError
from loftnn.graph.inputs import is_plain
from loftnn.serialization import from_json, to_json
from loftnn.trees import flatten

Options = dict[str, Any]
Record = dict[str, Any]  # JSON
Change = list[Any]  # JSON: an option, the place of a group, its value before, and now

# These say how an optimizer runs on one rank, and not what it computes.
_LOCAL_KEYS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}


def options_of(groups: Sequence[Mapping[str, Any]]) -> list[Options]:
    """A copy of each group's options, less those that only say how it runs on one rank."""
    return [
        {
            key: value.clone() if isinstance(value, Tensor) else value
            for key, value in group.items()
            if key not in _LOCAL_KEYS and not callable(value)
        }
        for group in groups
    ]


def description_of(optimizer: Optimizer) -> dict[str, str]:
    """An optimizer's class and options, each under a name for error messages."""
    kind: type = type(optimizer)
    facts, taken = {"the optimizer": kind.__name__}, _options_taken(kind)
    for place, options in enumerate(options_of(optimizer.param_groups)):
        for key in taken.intersection(options):
            leaves = flatten(options[key])[0]
            texts = [
                f"{float(x):.6g}" if isinstance(x, (float, Tensor)) else str(x)
                for x in leaves
                if is_plain(x) or (isinstance(x, Tensor) and x.numel() == 1)
            ]
            facts[f"{key} of the optimizer's group {place}"] = ", ".join(texts)
    return {"the optimizer": facts.pop("the optimizer"), **dict(sorted(facts.items()))}


@functools.cache
def _options_taken(kind: type) -> set[str]:
    """The options that a script can give. Some optimizers keep their statistics beside those."""
    return {key for base in kind.__mro__ for key in inspect.signature(base.__init__).parameters}  # type: ignore[misc]


def records_of(options: Sequence[Options], schedule: Mapping[str, Any] | None) -> list[Record]:
    """For each group, its options, its place and the scheduler's state, as JSON."""
    stored = to_json(_without_functions(schedule), "The scheduler's state")
    return [
        {
            "options": to_json(own, "A group of the optimizer"),
            "place": place,
            "count": len(options),
            "schedule": stored,
        }
        for place, own in enumerate(options)
    ]


def _without_functions(value: Any) -> Any:
    """A scheduler's state without its functions, which its own constructor supplies."""
    if type(value) is dict:
        return {key: _without_functions(v) for key, v in value.items() if not callable(v)}
    return list(map(_without_functions, value)) if type(value) is list else value


def common_record(records: Mapping[str, Record], stand_ins: Sequence[Record], place: int) -> Record:
    """The record for the group at `place`: that of its parameters, or else a stand-in."""
    by_options = {json.dumps(record["options"]): name for name, record in records.items()}
    if len(by_options) > 1:
        first, second, *_ = by_options.values()
        raise CheckpointError(
            f"{first!r} and {second!r} were in groups with different options, and this optimizer "
            "has them in one. Build it as it was built when its state was stored."
        )
    return next(iter(records.values()), stand_ins[min(place, len(stand_ins) - 1)])


def schedule_for(fresh: Any, records: Sequence[Record]) -> Any:
    """The state for a scheduler whose own is `fresh`, and whose groups have those records."""

    def merged(own: Any, stored: list[Any]) -> Any:
        first = stored[0]
        if type(own) is dict and type(first) is dict:
            shared = (key for key in first if all(key in other for other in stored))
            return {
                **own,
                **{key: merged(own.get(key), [s[key] for s in stored]) for key in shared},
            }
        if not (type(own) is list and all(type(other) is list for other in stored)):
            return first
        if own and all(type(item) is dict and item for item in own) and len(own) == len(first):
            return [merged(item, [other[n] for other in stored]) for n, item in enumerate(own)]
        pairs = list(zip(stored, records, strict=True))
        by_group = len(own) == len(records) and all(len(s) == found["count"] for s, found in pairs)
        if by_group and not _same(_without_functions(own), first):
            return [values[record["place"]] for values, record in pairs]
        return first

    return merged(fresh, [from_json(record["schedule"]) for record in records])


def changes_between(before: Sequence[Options], now: Sequence[Options]) -> list[Change]:
    """What a script has set by hand. An option that changed in one group is listed for all."""
    pairs = list(zip(before, now, strict=False))
    keys = {key for old, new in pairs for key in new if not _same(old.get(key), new[key])}
    return [
        to_json([key, place, old.get(key), new.get(key)], "A group of the optimizer")
        for key in sorted(keys)
        for place, (old, new) in enumerate(pairs)
    ]


def changed(options: Sequence[Options], changes: Sequence[Change]) -> list[Options]:
    """The new values for each group, which need not be those that the changes were made to."""
    by_key: dict[str, list[list[Any]]] = {}
    for key, *change in map(from_json, changes):
        by_key.setdefault(key, []).append(change)
    return [
        {key: _new_value(key, place, own.get(key), found) for key, found in by_key.items()}
        for place, own in enumerate(options)
    ]


def _new_value(key: str, place: int, value: Any, changes: list[list[Any]]) -> Any:
    for _, before, now in sorted(changes, key=lambda change: change[0] != place):
        if _same(before, value):
            return now
    pairs = {(b, n) for _, b, n in changes if isinstance(b, float) and isinstance(n, float) and b}
    if len(pairs) > 1 and len({now for _, now in pairs}) == 1:
        return min(pairs)[1]
    if len(pairs) > 1 and len({f"{now / before:.12g}" for before, now in pairs}) == 1:
        return value * min(pairs)[1] / min(pairs)[0]
    raise InputError(
        f"The script changed {key} by hand from {[change[1] for change in changes]}, and a rank "
        f"that has to repeat that has {value}. Pass scheduler=, which runs on every rank."
    )


def _same(first: Any, second: Any) -> bool:
    return first is second or bool(to_json(first, "An option") == to_json(second, "An option"))
