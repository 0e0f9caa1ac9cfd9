"""The language in which faults are scripted for an emulated cluster."""

import itertools
import math
import re
import shlex
from dataclasses import dataclass

from loftnn.cluster import Cluster
from loftnn.errors import InputError
from loftnn.units import parse_bytes_per_second, parse_seconds

_FORMS = "cut A B, cut A to B, slow A B 10Mbit/s, mend A B, slow A 3, mend A, kill A, or restart A"


@dataclass(frozen=True)
class Fault:
    """An action on `links`, which are (sender, receiver) pairs, or else on `ranks`.

    `value` is a link's bytes a second, or how many times slower a device gets.
    """

    text: str
    action: str
    ranks: tuple[int, ...] = ()
    links: tuple[tuple[int, int], ...] = ()
    value: float = 1.0


def parse_timed(text: str, cluster: Cluster) -> tuple[float, Fault]:
    """Parses a fault with its time, such as "30s: cut A B". The time is in seconds."""
    when, colon, what = text.partition(":")
    try:
        if not colon:
            raise ValueError('it needs a time, as in "30s: kill edge-1"')
        seconds = parse_seconds(when)
    except ValueError as error:
        raise InputError(f"The fault {text!r}: {error}.") from None
    return seconds, parse(what, cluster)


def parse(text: str, cluster: Cluster) -> Fault:
    """Parses a fault without a time, such as "cut A B"."""
    try:
        return _parse(text.strip(), cluster)
    except ValueError as error:
        raise InputError(f"The fault {text.strip()!r}: {error}.") from None


def _parse(text: str, cluster: Cluster) -> Fault:
    action, *words = shlex.split(text) or [""]
    action, one_way = action.lower(), len(words) > 2 and words[1].lower() == "to"
    if one_way:
        del words[1]
    if action in ("kill", "restart", "mend") and len(words) == 1:
        return Fault(text, action, _ranks(words[0], cluster))
    if action == "slow" and len(words) == 2 and not one_way:
        if not (re.fullmatch(r"\d+\.?\d*", words[1]) and 1 <= float(words[1]) <= 100):
            raise ValueError("give a device and a factor from 1 to 100, or two devices and a rate")
        return Fault(text, action, _ranks(words[0], cluster), value=float(words[1]))
    if not (
        (action in ("cut", "mend") and len(words) == 2) or (action == "slow" and len(words) > 2)
    ):
        raise ValueError(f"write {_FORMS}")
    pairs = itertools.product(_ranks(words[0], cluster), _ranks(words[1], cluster))
    if not (links := [(a, b) for a, b in pairs if a != b]):
        raise ValueError("a device has no link to itself. Name two")
    links += [] if one_way else [(b, a) for a, b in links]
    rate = parse_bytes_per_second(" ".join(words[2:])) if action == "slow" else math.inf
    return Fault(text, action, links=tuple(links), value=rate)


def _ranks(name: str, cluster: Cluster) -> tuple[int, ...]:
    """The ranks that a name means: a device, a [[device]] with a count, a site, or a number."""
    wanted, members = name.casefold(), cluster.members
    for labels in (
        [member.name for member in members],
        [re.sub(r"-\d+$", "", member.name) for member in members],
        [member.site for member in members],
        map(str, range(len(members))),
    ):
        if found := [n for n, label in enumerate(labels) if label and label.casefold() == wanted]:
            return tuple(found)
    names = ", ".join(member.name for member in cluster.members[:12])
    raise ValueError(f"{name!r} is no device, site or rank. Choose among {names}")
