"""Which checkpoint a job goes on from, of those that its ranks have at one path.

Whichever rank is the lowest writes a checkpoint, so after losses the newest may be on any disk.
"""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from loftnn import errors
from loftnn.comm.call import Call
from loftnn.errors import CheckpointError, NoCheckpointError
from loftnn.state.checkpoint import MANIFEST, PREVIOUS, Reader, is_damage, rescues_in

log = logging.getLogger("loftnn")


class Offer(NamedTuple):
    """A checkpoint whose manifest is sound. `rank` is a number in the group."""

    rank: int
    folder: str
    manifest: str
    run: str
    is_finite: bool
    saved_at: float
    steps: int


class Choice(NamedTuple):
    """Only the rank of the `offer` has a `reader`. `saved_at` is the run's latest time."""

    offer: Offer
    reader: Reader | None
    saved_at: float


def choose(call: Call, path: Path, own_run: str, has_lost: bool) -> Choice:
    """Every rank calls this, and gets the newest whole checkpoint of one run.

    That is `own_run` if it has one there, and else the run of the lowest rank's checkpoint.
    If the job `has_lost` ranks, it always says which.
    """
    found, failures = zip(*call.exchange(_offers(call.rank, path)), strict=True)
    offers, names = [Offer(*x) for own in found for x in own], call.connections.global_ranks
    damage = [(rank, text) for rank, (kind, text) in enumerate(failures) if kind == "damage"]
    for rank, (kind, text) in enumerate(failures):
        if kind == "CheckpointError" and (not rank or "format_version" in text):
            raise CheckpointError(text)
    if not offers:
        kind, text = ("CheckpointError", damage[0][1]) if damage else failures[0]
        raise getattr(errors, kind)(text)
    runs = list(dict.fromkeys(offer.run for offer in offers))
    run = own_run if own_run in runs else runs[0]
    others = [o for o in offers if o.run != run and o[1:3] == (str(path), MANIFEST)]
    if others and offers[0].rank and run != own_run:
        raise CheckpointError(
            f"Ranks {names[offers[0].rank]} and {names[others[0].rank]} have checkpoints of "
            f"different runs in {path}, and rank {names[0]} has none. Delete one of them."
        )
    offers = [offer for offer in offers if offer.run == run]
    for offer in sorted(offers, key=lambda offer: offer[4:], reverse=True):
        reader, failure = None, None
        try:
            reader = Reader(offer.folder, offer.manifest) if offer.rank == call.rank else None
        except CheckpointError as error:
            failure = str(error)
        if not (failure := call.exchange(failure)[offer.rank]):
            if not call.rank:
                _tell(offer, path, damage, others, names, has_lost)
            return Choice(offer, reader, max(offer.saved_at for offer in offers))
        damage.append((offer.rank, failure))
    raise CheckpointError(damage[0][1])


def _offers(rank: int, path: Path) -> tuple[list[Offer], list[Any]]:
    """What this rank has, and the kind and the text of the error that its main manifest gives."""
    found, failure = [], ["", ""]
    for folder, name in [(path, MANIFEST), (path, PREVIOUS), *rescues_in(path)]:
        try:
            reader = Reader(folder, name, checked=())
            facts = reader.run, reader.facts.get("finite", True), reader.facts.get("saved_at", 0.0)
            found.append(Offer(rank, str(folder), name, *facts, reader.facts["progress"]["steps"]))
        except OSError as error:  # such as a folder above it that this machine's user may not read
            failure = (
                failure
                if failure[0] or found
                else ["CheckpointError", f"Cannot read {path}: {error.strerror}."]
            )
        except CheckpointError as error:
            if (folder, name) == (path, MANIFEST):
                kind = (
                    NoCheckpointError if isinstance(error, NoCheckpointError) else CheckpointError
                )
                failure = ["damage" if is_damage(error) else kind.__name__, str(error)]
    return found, failure


def _tell(
    offer: Offer,
    path: Path,
    damage: list[tuple[int, str]],
    others: list[Offer],
    names: list[int],
    has_lost: bool,
) -> None:
    for text, rank in {text: rank for rank, text in reversed(damage)}.items():
        log.warning("Rank %d: %s", names[rank], text.partition(" Use an unchanged")[0])
    for other in others:
        text = "Rank %d has another run's checkpoint in %s, of step %d. It is not used."
        log.warning(text, names[other.rank], path, other.steps)
    is_usual = offer[:3] == (0, str(path), MANIFEST) and not (damage or others or has_lost)
    log.log(
        logging.INFO if is_usual else logging.WARNING,
        "Loading step %d from %s%s on rank %d.",
        offer.steps,
        "the checkpoint before the last in " * (offer.manifest == PREVIOUS),
        offer.folder,
        names[offer.rank],
    )
