"""When a site pushes, answers and rests. Of two sites, the one with the higher number pushes."""

import logging
import math
import time
from collections.abc import Collection
from typing import Any

from loftnn.comm.control import STALL_SECONDS
from loftnn.comm.pulse import patience_seconds
from loftnn.configuration import Sites
from loftnn.errors import InputError
from loftnn.resilience.outer import Outer, Pair, fingerprint, novelty
from loftnn.resilience.relay import Neighbour, Relay
from loftnn.resilience.shelf import Room, Shelf

log = logging.getLogger("loftnn")

_NOTICE_SECONDS = 10.0


class Diplomat:
    """On the lowest rank of a site. Only `settle` waits."""

    def __init__(
        self,
        sites: Sites,
        site: int,
        relay: Relay,
        room: Room,
        model: str,
        weights: Collection[str],
    ) -> None:
        self._sites, self._relay, self._weights = sites, relay, weights
        self.outer = Outer(sites, site, weights, room)
        self._terms = {"the model": model, "the sites": str(list(map(list, sites.ranks)))}
        self._known: dict[int, Neighbour] = {}
        self._waited = dict.fromkeys(range(len(sites.ranks)), 0)  # steps since the last push
        self._samples = 0  # of this process
        self._sound = True
        self._rested_with: set[Neighbour] = set()
        self._publish()

    def begin(self, model: Shelf) -> bool:
        """Like `work`, it tells whether the model has changed."""
        self.outer.begin(model)
        self.note_load()
        return False

    def note_load(self) -> None:
        self._sound = True
        self._note_change()

    def _note_change(self) -> None:
        while self._rested_with:
            self._relay.tell(self._rested_with.pop(), {"kind": "step"})
        self._publish()

    def count(self, samples: int) -> None:
        """Of one step."""
        self.outer.clock[self.outer.site] += samples
        self._samples += samples
        self._waited = {site: steps + 1 for site, steps in self._waited.items()}
        self._note_change()

    def has_work(self) -> bool:
        return self._relay.failure is not None or any(
            n.messages or self._is_due(n, self._sites.sync_every) for n in self._neighbours()
        )

    def work(self, model: Shelf, every: int | None = None) -> bool:
        """Whether the model has changed."""
        self._check(model)
        changed = False
        for neighbour in self._neighbours():
            while neighbour.messages:
                changed |= self._take(neighbour, model, *neighbour.messages.popleft())
        for neighbour in self._neighbours():
            if self._sound and self._is_due(neighbour, every or self._sites.sync_every):
                self._push(neighbour, model, exact=False)
        self._publish()
        return changed

    def settle(self, model: Shelf, wait_seconds: float, timeout_seconds: float) -> bool:
        """Until the sites in contact rest with the same model, and `wait_seconds` for the others.

        True if all sites have it.
        """
        relay, start, others = self._relay, time.monotonic(), len(self._sites.ranks) - 1
        patience, digest = patience_seconds(timeout_seconds), fingerprint(model)
        least = max(start + wait_seconds, relay.started_at + STALL_SECONDS)
        told: dict[Neighbour, Any] = {}
        busy_at, counts, notice_at = start, list[Any](), start + _NOTICE_SECONDS
        for neighbour in self._neighbours():
            if neighbour.moved_on or not (neighbour.peer.in_contact or neighbour.peer.ended):
                neighbour.rest = None
        while True:
            digest = fingerprint(model) if self.work(model, 1) else digest
            agreed = [n for n in self._neighbours() if n.rest and n.rest["digest"] == digest]
            near = [
                n for n in self._neighbours() if n.peer.in_contact and n.status.get("sound", True)
            ]
            # It takes a second word to know that a neighbour's neighbours agree as well.
            rest = {"kind": "rest", "digest": digest, "settled": set(near) <= set(agreed)}
            for neighbour in near:
                if told.get(neighbour) != rest:
                    relay.tell(neighbour, rest)
                    told[neighbour] = rest
                if neighbour.resting and neighbour not in agreed and self._is_due(neighbour, 0):
                    self._push(neighbour, model, exact=True)
            awaited = [n.site for n in near if not (n in agreed and n.rest and n.rest["settled"])]
            now = time.monotonic()
            if counts != (counts := [neighbour.status.get("samples") for neighbour in near]):
                busy_at = now
            if now > max(busy_at, relay.moved_at) + patience and awaited:
                log.warning(
                    "Site %d has done nothing for %g s, and is left out.", awaited[0], patience
                )
                break
            # A site can be heard a moment before it can be reached, and waits for an answer.
            answered = [n for n in agreed if n in told or n.peer.ended]
            if not self._sound or (not awaited and (len(answered) == others or now > least)):
                break
            if now > notice_at:
                whom = f"site {awaited[0]} to merge too" if awaited else "a contact"
                log.warning("Site %d waits for %s.", self.outer.site, whom)
                notice_at = math.inf
            relay.wait()
        for neighbour in told:
            relay.tell(neighbour, {"kind": "unrest"})
        self._rested_with.update(told)
        return len(agreed) == others

    def _neighbours(self) -> list[Neighbour]:
        found = list(self._relay.neighbours.values())
        for neighbour in found:
            if self._known.setdefault(neighbour.site, neighbour) is not neighbour:  # it restarted
                self._known[neighbour.site], self.outer.pairs[neighbour.site] = neighbour, Pair()
        return found

    def _is_due(self, neighbour: Neighbour, every: int) -> bool:
        return (
            neighbour.site < self.outer.site
            and neighbour.peer.in_contact
            and neighbour.status.get("sound", False)
            and self._waited[neighbour.site] >= every
            and not self.outer.pairs[neighbour.site].push
        )

    def _push(self, neighbour: Neighbour, model: Shelf, exact: bool) -> None:
        head, message = self.outer.push(neighbour.site, model, exact)
        self._relay.send(neighbour, {**head, "terms": self._terms, "at": self._samples}, message)
        self._waited[neighbour.site] = 0

    def _take(self, sender: Neighbour, model: Shelf, head: dict[str, Any], message: Shelf) -> bool:
        outer, (clock, origin) = self.outer, (list(self.outer.clock), self.outer.origin)
        if head["kind"] == "reply":
            outer.accept(sender.site, model, head, message)
            if head.get("refused"):
                self._waited[sender.site] = self._sites.sync_every
        elif self._sound and head["terms"] == self._terms:
            reply, merged = outer.answer(sender.site, model, head, message)
            since = max(0, sender.status.get("samples", 0) - head["at"])
            self._relay.send(sender, {**reply, "since": since}, merged)
        else:
            self._relay.send(sender, {"kind": "reply", "name": head["name"], "refused": True})
        if not outer.is_related(origin):
            text = (
                "Site %d began with other weights than site %d, and takes those. Seed both alike."
            )
            log.warning(text, outer.site, outer.origin[0])
        elif samples := novelty(outer.clock, clock):
            log.info(
                "Site %d has merged %d samples from site %d.", outer.site, samples, sender.site
            )
        return not head.get("refused")

    def _check(self, model: Shelf) -> None:
        if failure := self._relay.failure:
            self._relay.failure = None
            raise failure
        for neighbour in self._neighbours():
            for topic, theirs in neighbour.status.get("terms", {}).items():
                if neighbour.peer.in_contact and theirs != self._terms[topic]:
                    text = (
                        f"Sites {self.outer.site} and {neighbour.site} differ in {topic}: "
                        f"{self._terms[topic]}, and {theirs}. Give every rank the same."
                    )
                    self._relay.tell(neighbour, {"kind": "objection", "text": text})
                    raise InputError(text)
        # A site that has diverged must not take the others with it.
        sound = all(model.get(name)[-1].isfinite().all() for name in self._weights)
        if self._sound and not sound:
            log.warning(
                "Site %d has weights that are not finite, and stops merging.", self.outer.site
            )
        self._sound = sound

    def _publish(self) -> None:
        self._relay.status = {"terms": self._terms, "samples": self._samples, "sound": self._sound}
