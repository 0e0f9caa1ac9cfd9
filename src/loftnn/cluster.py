"""Devices and the links between them, and the file that describes them."""

import itertools
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loftnn import schemas
from loftnn.contact import Contact
from loftnn.errors import InputError
from loftnn.files import PathLike, read_settings
from loftnn.units import format_rate

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Array = NDArray[np.float64]

MOST_DEVICES = 4096
OWN_MEDIUM = -1
_DEEP_KEY = r"(?:\.[^.,=\n]+){33}"


@dataclass(frozen=True)
class Member:
    """One rank's device, with either its `speed` relative to one core here, or its `gflops`."""

    name: str
    speed: float | None = None
    gflops: float | None = None
    memory_bytes: int | None = None
    site: str | None = None
    data: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Cluster:
    """The devices of a job by rank, and the links between them, indexed [sender, receiver].

    Pairs with the same number in `media` take turns on one shared link; -1 is a link of the pair's
    own. `contact_places` has an index into `contacts` for a link that is only up at times, and -1
    for any other.
    """

    members: tuple[Member, ...]
    bytes_per_second: Array
    delay_seconds: Array
    media: NDArray[np.int32]
    contacts: tuple[Contact, ...] = ()
    contact_places: NDArray[np.int32] | None = None

    @classmethod
    def load(cls, path: PathLike) -> "Cluster":
        """Reads a cluster file."""
        text = read_settings(path)
        try:
            if re.search(
                _DEEP_KEY, re.sub("#.*", "", text)
            ):  # the parser would take minutes over a long one
                raise RecursionError
            data = tomllib.loads(text)
        except RecursionError:
            raise InputError(
                f"{path} is nested too deeply. A cluster file needs three levels, and may have 32."
            ) from None
        except tomllib.TOMLDecodeError as error:
            raise InputError(_not_toml(path, text, str(error))) from None
        file = schemas.validated(schemas.ClusterFile, data, path, schemas.CLUSTER_FORMAT)
        try:
            return _from_file(file)
        except ValueError as error:
            raise InputError(f"{path}, {error}.") from None

    def of_ranks(self, ranks: Sequence[int]) -> "Cluster":
        """The cluster of those ranks alone, numbered from 0 in the order given."""
        if list(ranks) == list(range(len(self.members))):
            return self
        pairs = np.ix_(ranks, ranks)
        rates, delays = self.bytes_per_second[pairs], self.delay_seconds[pairs]
        part = Cluster(tuple(self.members[r] for r in ranks), rates, delays, self.media[pairs])
        if self.contact_places is None or (self.contact_places[pairs] < 0).all():
            return part
        return replace(part, contacts=self.contacts, contact_places=self.contact_places[pairs])

    def contact(self, sender: int, receiver: int) -> Contact | None:
        """When the link between two ranks is up, or None if it always is."""
        place = -1 if self.contact_places is None else self.contact_places[sender, receiver]
        return self.contacts[place] if place >= 0 else None

    def sites(self) -> list[list[int]]:
        """Groups the ranks so that the links inside each group are always up.

        Devices with the same `site` stay together. Where there are contacts, sites that no link
        joins count as out of each other's reach.
        """
        names = np.array([member.site for member in self.members], dtype=object)
        groups: list[list[int]] = []
        for rank, member in enumerate(self.members):
            apart = np.zeros(len(self.members), dtype=bool)
            if self.contact_places is not None:
                unlinked = np.isinf(self.bytes_per_second[rank]) & (names != member.site)
                apart = (self.contact_places[rank] >= 0) | unlinked
            possible = [group for group in groups if not apart[group].any()]
            alike = [group for group in possible if self.members[group[-1]].site == member.site]
            if not possible:
                groups.append([])
            (alike or possible or groups[-1:])[0].append(rank)
        return groups

    def __repr__(self) -> str:
        return f"Cluster({', '.join(member.name for member in self.members)})"


def dedicated_links(members: Sequence[Member], rates: Array, delays: Array) -> Cluster:
    """A cluster in which every pair of devices has a link of its own that is always up."""
    return Cluster(tuple(members), rates, delays, np.full(rates.shape, OWN_MEDIUM, dtype=np.int32))


def _not_toml(path: PathLike, text: str, error: str) -> str:
    number = error.partition("(at line ")[2].partition(",")[0]
    line = f": {text.split(chr(10))[int(number) - 1].strip()[:100]}" if number.isdecimal() else ""
    return (
        f"{path} is not valid TOML. {error}{line}\nWrite names and quantities in straight quotes "
        '(rate = "100 Mbit/s"), numbers with a point, and true in lower case.'
    )


def _from_file(file: schemas.ClusterFile) -> Cluster:
    if sum(table.count for table in file.device) > MOST_DEVICES:
        raise ValueError(f"count: a cluster has at most {MOST_DEVICES} devices")
    members: list[Member] = []
    # The names that a link can use, and how specific each is: devices overrule sites.
    places: dict[str, tuple[list[int], int]] = {}
    for number, table in enumerate(file.device, 1):
        ranks = list(range(len(members), len(members) + table.count))
        names = (
            [f"{table.name}-{n}" for n in range(table.count)] if table.count > 1 else [table.name]
        )
        entries = {
            table.name: (ranks, 1),
            **{n: ([r], 2) for n, r in zip(names, ranks, strict=True)},
        }
        for name, entry in entries.items():
            if places.setdefault(name.casefold(), entry) is not entry:
                raise ValueError(f"device {number}, name: {name!r} is there twice. Rename one")
        fields = (table.speed, table.gflops, table.memory, table.site, table.data)
        members += [Member(name, *fields) for name in names]
    sites: dict[str, list[int]] = {}
    for rank, member in enumerate(members):
        if member.site:
            sites.setdefault(member.site.casefold(), []).append(rank)
    for site, ranks in sites.items():
        if places.setdefault(site, (ranks, 0))[0] != ranks:
            raise ValueError(f"site: {site!r} is also the name of a device. Rename one")

    groups = {*sites, *(t.name.casefold() for t in file.device if "count" in t.model_fields_set)}
    shape, default = (len(members), len(members)), file.default_link
    cluster = dedicated_links(
        members, np.full(shape, default.rate or np.inf), np.full(shape, default.delay)
    )
    specificity = np.full(shape, -1, dtype=np.int8)
    places_of_contacts, contacts = np.full(shape, -1, dtype=np.int32), list[Contact]()
    for number, link in enumerate(file.link, 1):
        for name in link.between:
            if name.casefold() not in places:
                raise ValueError(
                    f"link {number}, between: {name!r} is no device or site. "
                    f"Choose among {', '.join(itertools.islice(places, 12))}"
                )
        (first, near), (second, far) = (places[name.casefold()] for name in link.between)
        if first == second and not first[1:] and link.between[0].casefold() in groups:
            continue  # a site that has one device left
        there = _apply_link(cluster, specificity, near + far, first, second, link, number)
        for pairs in (there, there[::-1]):
            places_of_contacts[pairs] = len(contacts) if link.contact else -1
        contacts += [link.contact.contact()] if link.contact else []
    np.fill_diagonal(places_of_contacts, -1)
    if (places_of_contacts >= 0).any():
        cluster = replace(cluster, contacts=tuple(contacts), contact_places=places_of_contacts)
    np.fill_diagonal(cluster.bytes_per_second, np.inf)
    np.fill_diagonal(cluster.delay_seconds, 0.0)
    return cluster


def _apply_link(
    cluster: Cluster,
    specificity: NDArray[np.int8],
    level: int,
    first: list[int],
    second: list[int],
    link: schemas.LinkTable,
    number: int,
) -> tuple[Any, Any]:
    """Enters a [[link]] in the tables, except where a more specific one applies.

    Returns the senders and the receivers that it has set, in one direction.
    """
    inside = first == second
    if inside and (len(first) == 1 or link.rate[0] != link.rate[1]):
        problem = "between: a device has no link to itself" if len(first) == 1 else "rate: give one"
        raise ValueError(f"link {number}, {problem}. A link inside a site joins all its devices")
    senders, receivers = (axis.ravel() for axis in np.meshgrid(first, second))
    if (specificity[senders, receivers][senders != receivers] == level).any():
        raise ValueError(
            f"link {number}, between: an earlier link joins the same devices. Keep one"
        )
    wins = specificity[senders, receivers] < level
    there = senders[wins], receivers[wins]
    for way, pairs in enumerate((there, there[::-1])):
        specificity[pairs] = level
        cluster.bytes_per_second[pairs] = link.rate[way]
        cluster.delay_seconds[pairs] = link.delay
        # Between two places each direction is a medium. Inside one, all share a single one.
        cluster.media[pairs] = 2 * number + (0 if inside else way) if link.shared else OWN_MEDIUM
    return there


def as_toml(cluster: Cluster) -> str:
    """The text of a cluster file for a measured cluster, whose members have gflops and memory."""
    lines = [f"format_version = {schemas.CLUSTER_FORMAT}"]
    for member in cluster.members:
        lines += ["", "[[device]]", f"name = {json.dumps(member.name, ensure_ascii=False)}"]
        lines += [
            f"gflops = {member.gflops:.4g}",
            f'memory = "{(member.memory_bytes or 0) >> 20} MiB"',
        ]
    for a, b in itertools.combinations(range(len(cluster.members)), 2):
        names = [cluster.members[rank].name for rank in (a, b)]
        rates = [format_rate(cluster.bytes_per_second[pair]) for pair in ((a, b), (b, a))]
        delay = (cluster.delay_seconds[a, b] + cluster.delay_seconds[b, a]) / 2
        lines += ["", "[[link]]", f"between = {json.dumps(names, ensure_ascii=False)}"]
        lines += [f"rate = {json.dumps(rates)}", f'delay = "{1000 * delay:.3g} ms"']
    return "\n".join(lines) + "\n"
