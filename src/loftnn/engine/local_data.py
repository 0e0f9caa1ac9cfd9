"""`data="local"`: the ranks with data announce each call, and the others follow."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch

from loftnn.comm.consistency import CLOSING
from loftnn.engine.modes import conditions_of
from loftnn.engine.planner import split_sample
from loftnn.engine.session import Session
from loftnn.errors import InputError, PeerLostError
from loftnn.graph.descriptions import MadeUp, describe
from loftnn.graph.inputs import Batch
from loftnn.runtime.feeding import Local
from loftnn.trees import flatten


class NoSamples(InputError):
    """Every rank raises it by itself."""


@dataclass(frozen=True)
class Union:
    """The batch of all ranks together, with made-up values."""

    inputs: Batch
    targets: Batch | None
    local: Local


class LocalData:
    """Every rank makes one. Those with a `sample` hold data."""

    def __init__(self, session: Session, sample: Any) -> None:
        self._session, self._transport = session, session.transport
        self._count = 0  # of the announcements so far
        self._heard: Any = None
        self._like: Batch | None = None
        with session.call("comparing the samples") as call:
            if sample is not None:
                self._like = split_sample(sample)[0]
            entries = call.exchange(
                None if sample is None else self._entry(sample[0], None, False)[0]
            )
            self.holders = [rank for rank, entry in enumerate(entries) if entry]
            if not self.holders:
                raise InputError("No rank has data. Pass sample=(X, Y) on those that do.")
            self.example = self._union([entries[rank] for rank in self.holders], None, None)
        self.follows = sample is None
        self.announce("the start", {})  # so that a follower hears when a holder leaves

    def announce(
        self, name: str, settings: dict[str, Any], batch: tuple[Any, Any, bool] | None = None
    ) -> Union | None:
        """Every rank calls this before each call; a follower with what `listen` gave it.

        `batch` is the inputs, the targets, and whether there is a loss.
        """
        if self.follows and self._heard is None and self._count:
            raise InputError(f"This rank has no data, so it calls follow() in the place of {name}.")
        transport, tag = self._transport, f"announcement {self._count}"
        self._count += 1
        own: list[Batch | None] = [None, None]
        entries = {} if self._heard is None else {self.holders[0]: self._heard}
        if not self.follows:
            try:
                entry, *own = self._entry(*batch) if batch else ({}, None, None)
            except InputError as error:
                entry = {"error": f"Rank {transport.rank}: {error}"}
            entries[transport.rank] = {
                **entry,
                "name": name,
                "settings": {
                    **settings,
                    **conditions_of(self._session.state, self._session.device),
                },
            }
            transport.announce(tag, entries[transport.rank])
        self._heard = None
        found = [entries.get(rank) or transport.announced(rank, tag) for rank in self.holders]
        for rank, entry in zip(self.holders, found, strict=True):
            if "error" in entry:
                raise InputError(entry["error"])
            if entry["name"] != found[0]["name"]:
                left = CLOSING in (entry["name"], found[0]["name"])
                raise (PeerLostError if left else InputError)(
                    f"Rank {self.holders[0]} calls {found[0]['name']}, and rank {rank} calls "
                    f"{entry['name']}. The ranks with data must make the same calls in the same "
                    "order. One that has run out passes None for its batch."
                )
        return self._union(found, *own) if batch else None

    def listen(self, may_leave: bool) -> tuple[str, dict[str, Any]] | None:
        """On a follower: the next call and its settings, or None once the holders have left."""
        tag = f"announcement {self._count}"
        self._heard = self._transport.announced(self.holders[0], tag, may_leave)
        return None if self._heard is None else (self._heard["name"], self._heard["settings"])

    def _entry(
        self, inputs: Any, targets: Any, with_loss: bool
    ) -> tuple[dict[str, Any], Batch | None, Batch | None]:
        sized = [x for x in flatten(inputs)[0] if isinstance(x, torch.Tensor) and x.dim()]
        if inputs is None or (sized and not len(sized[0])):
            return {"rows": 0}, None, None
        batch = Batch.of_inputs(inputs, self._like)
        wanted = Batch.of_targets(targets, batch.rows) if with_loss else None
        entry = {
            "rows": batch.rows,
            "inputs": describe(batch),
            "targets": wanted and describe(wanted),
        }
        return entry, batch, wanted

    def _union(
        self, entries: list[dict[str, Any]], inputs: Batch | None, targets: Batch | None
    ) -> Union:
        counts = tuple(zip(self.holders, (entry["rows"] for entry in entries), strict=True))
        given = [
            (rank, entry)
            for rank, entry in zip(self.holders, entries, strict=True)
            if entry["rows"]
        ]
        if not given:
            raise NoSamples("The batch is empty on every rank. Pass at least one sample.")
        (first, like), rows = given[0], sum(count for _, count in counts)
        for (rank, entry), part in itertools.product(given, ("inputs", "targets")):
            if entry[part] != like[part]:
                raise InputError(
                    f"The {part} are {like[part][1]} on rank {first}, and {entry[part][1]} on rank "
                    f"{rank}. Only the number of samples may differ: pad the rest to one size."
                )
        wanted = MadeUp.of(like["targets"], rows) if like["targets"] else None
        return Union(MadeUp.of(like["inputs"], rows), wanted, Local(counts, inputs, targets))
