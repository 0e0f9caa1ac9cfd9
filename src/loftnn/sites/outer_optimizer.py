"""The arithmetic of merging two sites' models, after DiLoCo (Douillard et al., 2023).

A site's clock counts, for every site, the samples that are in its model (a version vector; Parker
et al., 1983). What one model has and the other lacks is its weight in their merge. So an update
that arrives twice, by whatever way, weighs nothing the second time.

Two sites keep a common base, their last merge. One pushes its difference from the base, and the
other replies with that of the merged model. What compression drops stays in the difference between
a site's model and the base, and so leaves with its next message. The site that replies also keeps
the merged model itself, since what it has not sent of that is no new work of its own.
"""

import copy
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loftnn.comm.codecs import decode, encode
from loftnn.comm.consistency import alike
from loftnn.configuration import Sites
from loftnn.graph.randomness import seed_from
from loftnn.net.packing import digest
from loftnn.sites.screening import Screen
from loftnn.state.store import MemoryBudget, StateStore

Head = dict[str, Any]
Clock = list[int]

_ORIGIN_TENSORS = 16
_HELD_BACK = 0.9  # about that part of the work in a sparse push stays behind for later ones
# Two changes oppose each other under that cosine. Their sites stay opposed for some rounds.
_OPPOSED_COSINE, _OPPOSED_ROUNDS = -0.1, 4


@dataclass
class Push:
    """A push that has no reply yet. `point` is the model as the other site will see it."""

    head: Head
    point: StateStore
    own_samples: int


@dataclass
class Pair:
    """What this site shares with another."""

    base: StateStore | None = None
    base_name: str | None = None
    merged: StateStore | None = None  # what the base would be if replies were not sparse
    momentum: StateStore | None = None
    momentum_samples: int = 0
    push: Push | None = None
    opposed_rounds: int = 0


def fingerprint(model: StateStore) -> str:
    return str(seed_from(*(digest(_value(model, name)) for name in sorted(model.contents()))))


def new_samples(clock: Sequence[int], other: Sequence[int]) -> int:
    """The samples that a model with `clock` has seen, and one with `other` has not."""
    return sum(max(0, own - theirs) for own, theirs in zip(clock, other, strict=True))


class OuterOptimizer:
    """Makes a site's messages to the others, and merges theirs into its model.

    A `model` is a store of whole tensors, which the methods change in place. `weights` names the
    parameters among them. Buffers are only ever averaged, so that a variance stays positive.
    """

    def __init__(
        self, sites: Sites, site: int, weights: Collection[str], budget: MemoryBudget
    ) -> None:
        self._sites, self.site, self._weights, self._budget = sites, site, set(weights), budget
        self.clock: Clock = [0] * len(sites.ranks)
        self.origin: list[Any] = []  # the site whose first weights these go back to, and their sums
        self.pairs: dict[int, Pair] = {}
        # For each other site, the samples whose work sparse merges have not fully exchanged: that
        # site's, and this one's. The clocks count them already.
        self.backlog = [[0.0, 0.0] for _ in sites.ranks]
        self._screens = [Screen() for _ in sites.ranks]

    def begin(self, model: StateStore) -> None:
        """Starts from weights that no site has trained yet."""
        names = sorted(self._weights)[:_ORIGIN_TENSORS]
        self.origin = [self.site, [_value(model, n).abs().double().sum().item() for n in names]]
        self.clock, name = [0] * len(self.clock), fingerprint(model)
        self.backlog = [[0.0, 0.0] for _ in self.clock]
        self.pairs = {site: Pair(model, name) for site in range(len(self.clock))}

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds beside the model, as JSON."""
        return copy.deepcopy({"clock": self.clock, "origin": self.origin, "backlog": self.backlog})

    def resume(self, state: Mapping[str, Any]) -> None:
        clock = self.clock = list(state["clock"])
        self.origin = state["origin"]
        self.backlog = list(state.get("backlog") or [[0.0, 0.0] for _ in clock])
        self.pairs = {site: Pair() for site in range(len(clock))}

    def push(self, site: int, model: StateStore, exact: bool) -> tuple[Head, StateStore]:
        """The message that starts a merge with `site`. An `exact` one has the whole model."""
        pair = self.pairs[site]
        base = None if exact else pair.base
        head = {**self._head(model, exact), "kind": "push", "name": secrets.token_hex(8)}
        head |= {"base": pair.base_name if base else None, "after": pair.base_name}
        message, point = self._encode(model, base)
        pair.push = Push(head, point, self.clock[self.site])
        return head, message

    def answer(
        self, site: int, model: StateStore, head: Head, message: StateStore
    ) -> tuple[Head, StateStore | None]:
        """Merges a push into the model, and gives the reply.

        The head also has the samples that the other site has trained on `since` its push. It may
        have each site's number of samples under which a round is `short`, and tell that this site
        `has stopped` to converge.
        """
        pair, reply = self.pairs[site], {"kind": "reply", "name": head["name"]}
        related = self.is_related(head["origin"])
        if head["base"] not in (None, related and pair.base_name):  # one has begun anew
            return {**reply, "refused": True}, None
        base = pair.base if head["base"] else None
        pushed, own = new_samples(head["clock"], self.clock), new_samples(self.clock, head["clock"])
        share, beta = self._share(model, self.clock, head), self._sites.outer_momentum
        follows = related and head["after"] == pair.base_name
        since, (theirs, ours) = head["since"], self._samples(site, head)
        is_sparse = self._sites.compression == "sparse" and related
        if is_sparse and (base or any(self.backlog[site])):
            # A sparse push brings parts of earlier work, and later ones bring the work `since`.
            share, reply["blended"] = (theirs + since) / ((theirs + since + ours) or 1), True
            since = 0
        self.backlog[site] = [_HELD_BACK * n * (is_sparse and bool(base)) for n in (theirs, ours)]

        def other(name: str) -> Tensor:
            value = _decode(message, base, name)
            if follows and pair.base and pair.merged and pair.merged.parts(name):
                return _wide(value) + (_value(pair.merged, name) - _value(pair.base, name))
            return value

        if follows and not is_sparse and self._is_opposed(site, model, other, head):
            # A few steps tilt a model towards its site's data, and more tilt it no further. So two
            # changes cancel only at equal weights, and a last one alone would spoil the model.
            share, beta = 0.5 if pushed and own else float(not pushed), 0.0
        if share:
            self._merge(pair, model, other, share, pushed + own, beta if base else None)
        self._take_in(head, share)
        message, pair.base = self._encode(model, base)
        pair.base_name = head["name"]
        pair.merged = self._differing(model, pair.base) if base and is_sparse else None
        reply |= {"pushed": pushed, "since": since}
        return {**self._head(model, "digest" in head), **reply}, message

    def accept(self, site: int, model: StateStore, head: Head, message: StateStore) -> None:
        """Merges the reply to this site's push into the model, which may have trained on."""
        pair = self.pairs[site]
        if not (push := pair.push) or push.head["name"] != head["name"]:
            return  # a checkpoint was loaded in the meantime
        pair.push, base = None, pair.base if push.head["base"] else None
        if head.get("refused"):
            pair.base = pair.base_name = None
            return
        # The reply's own backlog comes in later ones, for which the screen must be ready.
        brought = self._samples(site, head)[0] + head["pushed"]
        self.backlog[site] = [_HELD_BACK * brought * ("blended" in head), 0]
        later = self.clock[self.site] - push.own_samples
        self.clock[self.site] -= later
        share, related = self._share(model, self.clock, head), self.is_related(head["origin"])
        if (base or "blended" in head) and related and not new_samples(self.clock, head["clock"]):
            share = 1.0  # without new samples, a reply still brings what was held back
        # Work during a transfer is kept in full. But a push that waited for a window is older
        # than the model that it met: the work in between ran beside the other site's, and adding
        # both up would overshoot. So that part is averaged, as if it had been pushed.
        new, pushed = new_samples(head["clock"], self.clock), head["pushed"]
        stale = max(0, min(later, head["since"]) - pushed)
        pull = share * ((pushed + new) / (pushed + new + stale) if stale else 1)
        kept = 1 - stale / later * new / (pushed + new + stale) if stale else 1
        outright = share == 1 and not (related and (later or base))
        pair.base, pair.base_name = self._budget.store(), head["name"]
        for name in model.contents():
            merged, own = _decode(message, base, name), _value(model, name)
            pair.base.put(name, None, [merged])
            if outright or name not in self._weights or not own.is_floating_point():
                self._write(model, name, _blend(own, merged, 1 if outright else pull))
            elif share:
                point = _wide(_value(push.point, name))
                self._write(model, name, point + kept * (own - point) + pull * (merged - point))
        self._take_in(head, share)
        self.clock[self.site] += later if related or not share else 0

    def objection(
        self, site: int, model: StateStore, head: Head, message: StateStore
    ) -> str | None:
        """Why a push or a reply must be left out, if it must."""
        pair = self.pairs[site]
        asked = head if head["kind"] == "push" else pair.push and pair.push.head
        if (
            not asked
            or asked["name"] != head["name"]
            or asked["base"] not in (None, pair.base_name)
        ):
            return None
        base = pair.base if asked["base"] else None
        for name in model.contents():  # a mask holds infinity at both sites
            theirs, own = _decode(message, base, name), _value(model, name)
            if theirs.isnan().any() or (theirs.isinf().any() and not own.isinf().any()):
                return "is not finite"
        tensors = (
            (_decode(message, base, name), value, _value(base, name) if base else None)
            for name in self._weights
            if (value := _value(model, name)).is_floating_point()
        )
        if not self.is_related(head["origin"]):
            return Screen().objection(tensors, 0, 0)
        theirs_count, own_count = self._samples(site, head)
        theirs_count += head.get("pushed", 0)  # a reply has this site's work in it too
        return self._screens[site].objection(tensors, theirs_count, own_count)

    def _samples(self, site: int, head: Head) -> tuple[int, int]:
        """The samples behind the other site's part of a merge, and behind this site's."""
        theirs, own = map(int, self.backlog[site])
        return (
            theirs + new_samples(head["clock"], self.clock),
            own + new_samples(self.clock, head["clock"]),
        )

    def _head(self, model: StateStore, exact: bool) -> Head:
        head = {"clock": list(self.clock), "origin": self.origin}
        return {**head, "digest": fingerprint(model)} if exact else head

    def is_related(self, origin: list[Any]) -> bool:
        return alike(self.origin[1], origin[1])

    def _share(self, model: StateStore, clock: Clock, head: Head) -> float:
        """The weight of the other site's model in the merge, from 0 to 1."""
        if not self.is_related(head["origin"]):  # the average of unrelated networks is of no use
            both = [(head["origin"], head["clock"]), (self.origin, clock)]
            first, second = ((origin[0], -sum(counts), origin[1]) for origin, counts in both)
            return float(first < second)
        theirs, own = new_samples(head["clock"], clock), new_samples(clock, head["clock"])
        if theirs + own:
            return theirs / (theirs + own)
        return float("digest" in head and head["digest"] < fingerprint(model))

    def _take_in(self, head: Head, share: float) -> None:
        if self.is_related(head["origin"]):
            # The others know more of this site's own work than it does if it has restarted.
            regained = max(0, head["clock"][self.site] - self.clock[self.site])
            for pair in self.pairs.values():
                if pair.push:
                    pair.push.own_samples += regained
            self.clock = list(map(max, self.clock, head["clock"]))
            self.origin = min(self.origin, head["origin"])
        elif share:
            self.clock, self.origin = head["clock"], head["origin"]
            for pair in self.pairs.values():
                pair.push = pair.momentum = None

    def _is_opposed(
        self, site: int, model: StateStore, other: Callable[[str], Tensor], head: Head
    ) -> bool:
        """Whether this is a short round of sites that pull against each other."""
        pair, clock, limits = self.pairs[site], head["clock"], head.get("short", (0, 0))
        pushed, own = new_samples(clock, self.clock), new_samples(self.clock, clock)
        if not (pair.base and pushed < limits[0] and own < limits[1]):
            return False
        if pushed and own and self._cosine(pair.base, model, other) < _OPPOSED_COSINE:
            pair.opposed_rounds = _OPPOSED_ROUNDS
        elif not (pushed and own):  # such work is left out only at the end, and never a third's
            direct = sum(abs(clock[n] - self.clock[n]) for n in (site, self.site))
            if not (head.get("has stopped") and 0 < direct == pushed + own):
                return False
        pair.opposed_rounds -= 1
        return pair.opposed_rounds >= 0

    def _cosine(self, base: StateStore, model: StateStore, other: Callable[[str], Tensor]) -> float:
        """Of the angle between the two sites' changes."""
        products = torch.zeros(3, dtype=torch.float64, device="cpu")
        for name in self._weights:
            if (own := _value(model, name)).is_floating_point():
                a, b = ((_wide(x) - _value(base, name)).flatten() for x in (own, other(name)))
                products += torch.stack([a @ b, a @ a, b @ b]).cpu()
        return float(products[0] / products[1:].prod().sqrt())

    def _merge(
        self,
        pair: Pair,
        model: StateStore,
        other: Callable[[str], Tensor],
        share: float,
        samples: int,
        beta: float | None,
    ) -> None:
        """Blends the other model in. With a `beta`, an outer step with that momentum follows."""
        if beta is None or share == 1:
            for name in model.contents():
                self._write(model, name, _blend(_value(model, name), other(name), share))
            return
        assert pair.base is not None
        # The change of a whole orbit must not carry the next small one away.
        carried = beta * min(1.0, samples / max(1, pair.momentum_samples))
        momenta = self._budget.store()
        for name in model.contents():
            mean = _blend(_value(model, name), other(name), share)
            if name in self._weights and mean.is_floating_point():
                last = pair.merged if pair.merged and pair.merged.parts(name) else pair.base
                momentum = change = mean - _value(last, name)
                if pair.momentum:
                    momentum = change + carried * _value(pair.momentum, name)
                momenta.put(name, None, [momentum])
                step = self._sites.outer_lr * (change + beta * momentum)
                # Each pair of sites sees the others' progress too, and would speed it up once more.
                mean = mean + (step - change) / (len(self._sites.ranks) - 1)
            self._write(model, name, mean)
        pair.momentum, pair.momentum_samples = momenta, samples

    def _differing(self, model: StateStore, base: StateStore) -> StateStore:
        """The model's weights that are not those of `base`."""
        found = self._budget.store()
        for name in self._weights:
            if not torch.equal(value := _wide(_value(model, name)), _wide(_value(base, name))):
                found.put(name, None, [value])
        return found

    def _write(self, model: StateStore, name: str, value: Tensor) -> None:
        old = _value(model, name)
        model.put(name, None, [value := value.to(old.dtype)])
        # What one merge brings is no work of this site's, to another that is under way.
        for pair in (
            self.pairs.values() if name in self._weights and old.is_floating_point() else ()
        ):
            if pair.push:
                point = _wide(_value(pair.push.point, name))
                pair.push.point.put(name, None, [point + (_wide(value) - old)])

    def _encode(self, model: StateStore, base: StateStore | None) -> tuple[StateStore, StateStore]:
        """The model as a message against `base`, and the model that the receiver makes of it."""
        message, result = self._budget.store(), self._budget.store()
        for name in model.contents():
            value = _value(model, name)
            if base and torch.equal(value, _value(base, name).to(value.dtype)):
                message.put(name, None, ["unchanged"])
            elif base and name in self._weights and value.is_floating_point():
                change = (_wide(value) - _value(base, name)).to(value.dtype)
                message.put(name, None, ["change", *encode([change], self._sites.compression)])
            else:
                message.put(name, None, ["whole", value])
            result.put(name, None, [_decode(message, base, name)])
        return message, result


def _value(store: StateStore, name: str) -> Tensor:
    value: Tensor = store.get(name)[-1]
    return value


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _decode(message: StateStore, base: StateStore | None, name: str) -> Tensor:
    kind, *values = message.get(name)
    if kind == "whole":
        return _value(message, name)
    assert base is not None
    before = _value(base, name)
    return before if kind == "unchanged" else _wide(before) + _wide(decode(values)[0])


def _blend(own: Tensor, theirs: Tensor, share: float) -> Tensor:
    if share in (0, 1) or own.shape != theirs.shape or not own.is_floating_point():
        return theirs if share > 0.5 else own
    own, theirs = _wide(own), _wide(theirs)
    return torch.where(own == theirs, own, own.lerp(theirs, share))  # a mask may hold infinity
