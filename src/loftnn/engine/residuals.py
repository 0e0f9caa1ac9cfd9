"""What sparse sums have held back of the gradients, in checkpoints and under a new plan.

Each replica has a residual of its own, so a checkpoint has an entry for each.
"""

import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from loftnn.comm.call import Call
from loftnn.engine.engine import Engine
from loftnn.state.checkpoint import Reader
from loftnn.state.transfer import Entry, Move, transfer


def _key(name: str, replica: int) -> str:
    return f"{name}/residual/{replica}"


def _replicas(engine: Engine, name: str) -> list[int]:
    return sorted(engine.model.holders[name])


def _entry(residual: Tensor) -> Entry:
    return [{"group": None}, residual]


def gathered(call: Call, engine: Engine) -> Iterator[tuple[str, Entry]]:
    """Yields the checkpoint's entries on the lowest rank. All ranks run it to its end."""
    if engine.settings.compression != "sparse":
        return
    held = by_name(engine).items()
    own = {_key(name, _replicas(engine, name).index(call.rank)): value for name, value in held}
    keys = enumerate(call.exchange(list(own)))
    moves = [Move(key, None, rank, 0) for rank, theirs in keys for key in theirs]
    for key, _, entry in transfer(call, moves, engine.state, lambda k, _: _entry(own[k]), True):
        yield key, entry


def scattered(call: Call, engine: Engine, reader: Reader | None, source: int) -> dict[str, Tensor]:
    """Every rank calls this, and gets its residuals by name from the `reader` on rank `source`.

    Fewer replicas add up those of the others. A rank that sends no sparse sums gets none.
    """
    stored = reader and [key for key in reader.facts["entries"] if "/residual/" in key]
    keys, wanting = zip(
        *call.exchange([stored, engine.executor.residuals is not None]), strict=True
    )
    moves = []
    for key in keys[source]:
        name, _, replica = key.rpartition("/residual/")
        ranks = _replicas(engine, name)
        if wanting[sink := ranks[int(replica) % len(ranks)]]:
            moves.append(Move(key, None, source, sink))
    if len(moves) < len(keys[source]):
        warnings.warn(
            "The checkpoint has gradients that compression='sparse' had held back. They are "
            "dropped where this run sends no sparse sums. To keep them, resume with that "
            "compression and with replicas.",
            stacklevel=2,
        )
    found: dict[str, Any] = {}
    read: Any = reader and (lambda key, _: reader.entry(key))
    for key, _, (_, value) in transfer(call, moves, engine.state, read):
        name = key.rpartition("/residual/")[0]
        found[name] = value.to(call.device) + found.get(name, 0)
    return found


def put(engine: Engine, residuals: dict[str, Tensor]) -> None:
    """Makes those the residuals of this rank's parameters, as far as it sends sparse sums."""
    if (held := engine.executor.residuals) is not None:
        parameters = engine.model.named_parameters()
        held.clear()
        held.update({parameters[n]: value for n, value in residuals.items() if n in parameters})


def by_name(engine: Engine) -> dict[str, Tensor]:
    """This rank's residuals. A rank that is about to join has none."""
    held = (hasattr(engine, "executor") and engine.executor.residuals) or {}
    return {n: held[p] for n, p in engine.model.named_parameters().items() if p in held}
