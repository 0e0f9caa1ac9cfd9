"""`data="local"`: the ranks with data announce each command, and the others follow."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from loftnn.comm.consistency import CLOSING
from loftnn.engine.modes import Modes
from loftnn.engine.optimizer import LocalOptimizer
from loftnn.engine.param_groups import Change
from loftnn.errors import InputError, PeerLostError
from loftnn.graph.capture import CaptureCache
from loftnn.graph.descriptions import MadeUp, describe
from loftnn.graph.inputs import Batch
from loftnn.graph.samples import are_numbers
from loftnn.runtime.work import GlobalBatch, LocalSamples, split_sample
from loftnn.serialization import from_json
from loftnn.state.distributed_model import DistributedModel
from loftnn.trees import tensors_in

_EMPTY = "The batch is empty on every rank. Pass at least one sample."


class NoSamples(InputError):
    """No rank has a sample for this command. Every rank finds that out by itself."""


class Description(NamedTuple):
    """A rank's samples in one batch, without their values."""

    rows: int = 0
    inputs: Any = None
    targets: Any = None


class Announcement(NamedTuple):
    """What a rank with data tells all others before a command. Every field is JSON."""

    name: str = ""
    command: Any = None  # without its samples
    modes: Sequence[Any] = ()
    changes: Sequence[Change] = ()  # that the script has made to the optimizer's options
    batches: Sequence[Sequence[Any]] = ()  # each a `Description`
    error: str | None = None  # why this rank cannot use its samples


class LocalData:
    """Joins the ranks' own samples into one batch. Every rank makes one for each new group.

    Those with a `sample` are the `data_ranks`. The rest are followers.
    """

    def __init__(
        self,
        model: DistributedModel,
        optimizer: LocalOptimizer,
        sample: Any,
        captures: CaptureCache,
    ) -> None:
        self._model, self._optimizer, self._transport = model, optimizer, model.job.transport
        self._follows, self._count = sample is None, 0
        self._heard: Announcement | None = None
        self._changes: Sequence[Change] | None = None
        self._like: Batch | None = None
        with model.job.call("comparing the samples") as call:
            own = targets = None
            if sample is not None:
                self._like, targets = split_sample(sample, captures, are_numbers)
                own = _described(self._like, None)
            entries = call.exchange(own)
            self.data_ranks = [rank for rank, entry in enumerate(entries) if entry]
            if not self.data_ranks:
                raise InputError("No rank has data. Pass sample=(X, Y) on those that do.")
            described = [Description(*entries[rank]) for rank in self.data_ranks]
            self.example = self._join(described, self._like, targets)
        self._exchange(Announcement("the start"))  # so a follower hears when a rank leaves

    def announce(self, name: str, command: Any) -> None:
        """Every rank calls this before a command; a follower with the one that it has heard of."""
        self._exchange(self._announcement(name, command))

    def announce_batches(
        self, name: str, command: Any, samples: Sequence[tuple[Any, Any]], with_loss: bool
    ) -> tuple[GlobalBatch, ...]:
        """Like `announce`, for a command with this rank's inputs and targets in each batch."""
        own, read = self._announcement(name, command), []
        try:
            if not self._follows:
                read = [self._read(*pair, with_loss) for pair in samples]
                own = own._replace(batches=[_described(*pair) for pair in read])
        except InputError as error:
            own = own._replace(error=f"Rank {self._transport.rank}: {error}")
        by_rank = (entry.batches for entry in self._exchange(own))
        batches = []
        for place, found in enumerate(itertools.zip_longest(*by_rank, fillvalue=())):
            entries = [Description(*entry) for entry in found]
            if any(entry.rows for entry in entries):
                batches.append(self._join(entries, *(read[place] if read[place:] else ())))
        if not batches:
            raise NoSamples(_EMPTY)
        return tuple(batches)

    def listen(self, may_leave: bool) -> Announcement | None:
        """On a follower, waits for the next command. None if the ranks with data have left."""
        found = self._transport.await_announcement(self.data_ranks[0], self._tag(), may_leave)
        self._heard = None if found is None else Announcement(*found)
        self._changes = self._heard and self._heard.changes
        return self._heard

    def repeat_changes(self) -> None:
        """On a follower, sets the optimizer's options as the script with data has set its own."""
        if self._changes is not None:
            self._optimizer.repeat_changes(self._changes)

    def _tag(self) -> str:
        return f"announcement {self._count}"

    def _announcement(self, name: str, command: Any) -> Announcement:
        if not self._follows:
            return Announcement(name, command, Modes.of(self._model), self._optimizer.changes())
        if self._heard is None:
            raise InputError(f"This rank has no data, so it calls follow() in the place of {name}.")
        return self._heard

    def _exchange(self, own: Announcement) -> list[Announcement]:
        """Gives the announcements of all ranks with data, once they are known to agree."""
        transport, tag, ranks = self._transport, self._tag(), self.data_ranks
        known = {ranks[0]: self._heard} if self._follows else {transport.rank: own}
        self._count, self._heard = self._count + 1, None
        if not self._follows:
            transport.announce(tag, own)
        found = [known.get(r) or Announcement(*transport.await_announcement(r, tag)) for r in ranks]
        for rank, entry in zip(ranks, found, strict=True):
            if entry.error:
                raise InputError(entry.error)
            if entry.name != found[0].name:
                raise (PeerLostError if CLOSING in (entry.name, found[0].name) else InputError)(
                    f"Rank {ranks[0]} calls {found[0].name}, and rank {rank} calls {entry.name}. "
                    "The ranks with data must make the same calls in the same order. One that has "
                    "run out passes None for its batch."
                )
        return found

    def _read(self, inputs: Any, targets: Any, with_loss: bool) -> tuple[Any, Any]:
        """This rank's inputs and targets as batches. Both are None if it has no samples."""
        sized = [x for x in tensors_in(inputs) if x.dim()]
        if inputs is None or (sized and not len(sized[0])):
            return None, None
        # Other ranks capture the model on made-up inputs, and could make up no other lists.
        batch = Batch.of_inputs(inputs, self._like, targets, are_numbers)
        return batch, Batch.of_targets(targets, batch) if with_loss else None

    def _join(
        self, entries: list[Description], inputs: Batch | None = None, targets: Batch | None = None
    ) -> GlobalBatch:
        by_rank = dict(zip(self.data_ranks, entries, strict=True))
        if not (given := [(rank, entry) for rank, entry in by_rank.items() if entry.rows]):
            raise NoSamples(_EMPTY)
        (first, like), rows = given[0], sum(entry.rows for entry in entries)
        for (rank, entry), part in itertools.product(given, ("inputs", "targets")):
            if (theirs := getattr(entry, part)) != (expected := getattr(like, part)):
                raise InputError(
                    f"The {part} are {from_json(*expected)} on rank {first}, and "
                    f"{from_json(*theirs)} on rank {rank}. Only the number of samples may differ: "
                    "pad the rest to one size."
                )
        counts = tuple((rank, entry.rows) for rank, entry in by_rank.items())
        return GlobalBatch(
            MadeUp.of(like.inputs, rows),
            like.targets and MadeUp.of(like.targets, rows),
            LocalSamples(counts, inputs, targets),
        )


def _described(inputs: Batch | None, targets: Batch | None) -> Description:
    if inputs is None:
        return Description()
    return Description(inputs.rows, describe(inputs), targets and describe(targets))
