"""When a site pushes, answers and waits. Of two sites, the one with the higher number pushes."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from loftnn.comm.activity import patience_seconds
from loftnn.configuration import AtMost, Sites
from loftnn.errors import InputError
from loftnn.graph.state import ModelState
from loftnn.net.peer import STALL_SECONDS
from loftnn.sites.outer_optimizer import OuterOptimizer, Pair, fingerprint, new_samples
from loftnn.sites.peers import Neighbour, SitePeers
from loftnn.state.store import StateStore

log = logging.getLogger("loftnn")

_NOTICE_SECONDS = 10.0
# Without `sync_every`, merging may take that part of a site's time. It saves up what it cannot use
# between windows.
_MERGING_PART = 0.05


class SiteSync:
    """Runs a site's merges, on its lowest rank. Only `converge` waits for other sites."""

    def __init__(self, sites: Sites, site: int, peers: SitePeers, state: ModelState) -> None:
        self._sites, self._site, self._peers, self._weights = sites, site, peers, state.parameters
        self.outer_optimizer = OuterOptimizer(sites, site, state.parameters, peers.budget)
        ranks = str(list(map(list, sites.ranks)))
        self._invariants = {"the model": state.fingerprint(), "the sites": ranks}
        self._known: dict[int, tuple[Neighbour, int]] = {}  # with its term
        self._term, self._left_out = 0, set[int]()  # the sites whose last update it left out
        self._steps_since_push = [0] * len(sites.ranks)
        self._samples = self._step_samples = 0  # of this process, and of its last step
        self._finite = True
        self._affordable_at = time.monotonic()  # from when on it has time to merge again
        self._waited_with: set[Neighbour] = set()

    def begin(self, model: StateStore) -> None:
        """Starts from weights that no site has trained yet."""
        self.outer_optimizer.begin(model)
        self._finite = True
        self._note_change()

    def resume(self, state: Mapping[str, Any], term: int | None = None) -> None:
        """Starts from this site's checkpoint, or in a new `term` from its snapshot."""
        self.outer_optimizer.resume(state)
        self._term = self._term if term is None else term
        self._finite = True
        self._note_change()

    def _note_change(self) -> None:
        while self._waited_with:
            self._peers.tell(self._waited_with.pop(), {"kind": "step"})
        self._publish()

    def count_step(self, samples: int) -> None:
        self.outer_optimizer.clock[self._site] += samples
        self._samples, self._step_samples = self._samples + samples, samples
        self._steps_since_push = [steps + 1 for steps in self._steps_since_push]
        self._note_change()

    def count_merging(self, seconds: float) -> None:
        self._affordable_at += seconds / _MERGING_PART

    def _has_time(self) -> bool:
        return time.monotonic() >= self._affordable_at

    def _steps_between(self, other: Neighbour) -> int:
        is_affordable = self._has_time() and other.status.get("has time")
        every = self._sites.sync_every
        return 1 if is_affordable and isinstance(every, AtMost) else every

    def has_work(self) -> bool:
        return self._peers.failure is not None or any(
            n.messages or self._is_due(n, self._steps_between(n)) for n in self._neighbours()
        )

    def work(self, model: StateStore, has_stopped: bool = False) -> bool:
        """Takes in what has arrived, and pushes if that is due. Tells if the model has changed."""
        self._check(model)
        changed = False
        for neighbour in self._neighbours():
            while neighbour.messages:
                changed |= self._take(neighbour, model, has_stopped)
        for neighbour in self._neighbours():
            every = 1 if has_stopped else self._steps_between(neighbour)
            if self._finite and self._is_due(neighbour, every):
                self._push(neighbour, model, exact=False)
        self._publish()
        return changed

    def converge(
        self,
        model: StateStore,
        wait_seconds: float,
        timeout_seconds: float,
        on_wait: Callable[[], None],
    ) -> bool:
        """Merges until the sites in contact wait with the same model. Tells whether all have it.

        It waits `wait_seconds` for sites that are out of contact.
        """
        peers, start, others = self._peers, time.monotonic(), len(self._sites.ranks) - 1
        patience, digest = patience_seconds(timeout_seconds), fingerprint(model)
        least = max(start + wait_seconds, peers.started_at + STALL_SECONDS)
        told: dict[Neighbour, Any] = {}
        busy_at, counts, notice_at = start, list[Any](), start + _NOTICE_SECONDS
        for neighbour in self._neighbours():
            if neighbour.trained_since or not (neighbour.in_contact or neighbour.ended):
                neighbour.last_wait = None
        while True:
            digest = fingerprint(model) if self.work(model, has_stopped=True) else digest
            agreed = [
                n for n in self._neighbours() if n.last_wait and n.last_wait["digest"] == digest
            ]
            near = [n for n in self._neighbours() if n.in_contact and self._may_agree(n)]
            # It takes a second word to know that a neighbour's neighbours agree as well.
            note = {"kind": "waiting", "digest": digest, "converged": set(near) <= set(agreed)}
            for neighbour in near:
                if told.get(neighbour) != note:
                    peers.tell(neighbour, note)
                    told[neighbour] = note
                if neighbour.waiting and neighbour not in agreed and self._is_due(neighbour, 0):
                    self._push(neighbour, model, exact=True)
            awaited = [
                n.site
                for n in near
                if not (n in agreed and n.last_wait and n.last_wait["converged"])
            ]
            now = time.monotonic()
            if counts != (counts := [neighbour.status.get("samples") for neighbour in near]):
                busy_at = now
            if now > max(busy_at, peers.active_at) + patience and awaited:
                log.warning(
                    "Site %d has done nothing for %g s, and is left out.", awaited[0], patience
                )
                break
            # A site can be heard a moment before it can be reached, and waits for an answer.
            answered = [n for n in agreed if n in told or n.ended]
            if not self._finite or (not awaited and (len(answered) == others or now > least)):
                break
            if now > notice_at:
                whom = f"site {awaited[0]} to merge too" if awaited else "a contact"
                log.warning("Site %d waits for %s.", self._site, whom)
                notice_at = math.inf
            on_wait()
            peers.wait()
        for neighbour in told:
            peers.tell(neighbour, {"kind": "done waiting"})
        self._waited_with.update(told)
        return len(agreed) == others

    def _neighbours(self) -> list[Neighbour]:
        found = list(self._peers.neighbours.values())
        for neighbour in found:
            now = neighbour, neighbour.term
            if self._known.setdefault(neighbour.site, now) != now:  # it has restarted or recovered
                self._known[neighbour.site] = now
                self._left_out.discard(neighbour.site)
                self.outer_optimizer.pairs[neighbour.site] = Pair()
        return found

    def _may_agree(self, other: Neighbour) -> bool:
        is_apart = other.site in self._left_out or self._site in other.status.get("left out", ())
        return bool(other.status.get("finite", True)) and not is_apart

    def _is_sound(
        self, sender: Neighbour, model: StateStore, head: dict[str, Any], message: StateStore
    ) -> bool:
        """Whether a push or a reply may be merged. It tells of the first that may not."""
        objection = self.outer_optimizer.objection(sender.site, model, head, message)
        if objection and sender.site not in self._left_out:
            text = "Site %d leaves out an update of site %d, which %s. See that site's loss."
            log.warning(text, self._site, sender.site, objection)
        (self._left_out.add if objection else self._left_out.discard)(sender.site)
        return not objection

    def _is_due(self, neighbour: Neighbour, every: int) -> bool:
        return (
            neighbour.site < self._site
            and neighbour.in_contact
            and neighbour.status.get("finite", False)
            and self._steps_since_push[neighbour.site] >= every
            and not self.outer_optimizer.pairs[neighbour.site].push
        )

    def _short_round(self) -> int:
        """The samples under which a round of this site's is shorter than the default's longest."""
        every = self._sites.sync_every
        return every * self._step_samples if isinstance(every, AtMost) else 0

    def _push(self, neighbour: Neighbour, model: StateStore, exact: bool) -> None:
        head, message = self.outer_optimizer.push(neighbour.site, model, exact)
        more = {"invariants": self._invariants, "at": self._samples, "short": self._short_round()}
        self._peers.send(neighbour, head | more, message)
        self._steps_since_push[neighbour.site] = 0

    def _take(self, sender: Neighbour, model: StateStore, has_stopped: bool) -> bool:
        head, message = sender.messages.popleft()
        outer_optimizer = self.outer_optimizer
        clock, origin = list(outer_optimizer.clock), outer_optimizer.origin
        is_alike = head.get("invariants", self._invariants) == self._invariants
        if is_alike and self._finite and not head.get("refused"):
            head = head if self._is_sound(sender, model, head, message) else {**head, "refused": 1}
        if head["kind"] == "reply":
            outer_optimizer.accept(sender.site, model, head, message)
            if head.get("refused") and self._may_agree(sender):
                self._steps_since_push[sender.site] = self._sites.sync_every
        elif self._finite and is_alike and not head.get("refused"):
            head = head | {
                "since": max(0, sender.status.get("samples", 0) - head["at"]),
                "short": [head["short"], self._short_round()],
                "has stopped": has_stopped,
            }
            self._peers.send(sender, *outer_optimizer.answer(sender.site, model, head, message))
        else:
            self._peers.send(sender, {"kind": "reply", "name": head["name"], "refused": True})
        if not outer_optimizer.is_related(origin):
            text = (
                "Site %d began with other weights than site %d, and takes those. Seed both alike."
            )
            log.warning(text, self._site, outer_optimizer.origin[0])
        elif samples := new_samples(outer_optimizer.clock, clock):
            log.info(
                "Site %d has merged %d samples from site %d.", self._site, samples, sender.site
            )
        return not head.get("refused")

    def _check(self, model: StateStore) -> None:
        if failure := self._peers.failure:
            self._peers.failure = None
            raise failure
        for neighbour in self._neighbours():
            for topic, theirs in neighbour.status.get("invariants", {}).items():
                if neighbour.in_contact and theirs != self._invariants[topic]:
                    text = (
                        f"Sites {self._site} and {neighbour.site} differ in {topic}: "
                        f"{self._invariants[topic]}, and {theirs}. Give every rank the same."
                    )
                    self._peers.tell(neighbour, {"kind": "mismatch", "text": text})
                    raise InputError(text)
        # A site that has diverged must not take the others with it.
        finite = all(model.get(name)[-1].isfinite().all() for name in self._weights)
        if self._finite and not finite:
            log.warning("Site %d has weights that are not finite, and stops merging.", self._site)
        self._finite = finite

    def _publish(self) -> None:
        self._peers.status = {
            "invariants": self._invariants,
            "samples": self._samples,
            "finite": self._finite,
            "term": self._term,
            "has time": self._has_time(),
            "left out": sorted(self._left_out),
        }
