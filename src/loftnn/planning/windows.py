"""Whether the update between two sites fits their contact windows."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from loftnn.cluster import Cluster
from loftnn.contact import Window
from loftnn.units import format_bytes, format_duration, format_rate, format_table

SHOWN_WINDOWS = 12
_CONNECTING_SECONDS, _CONNECTING_TRIPS = 0.5, 12  # at the start of a window
_PAYLOAD = 0.95  # of a link's rate


@dataclass(frozen=True)
class SiteLink:
    """The link between the lowest ranks of two sites, with its first contact windows."""

    sites: tuple[int, int]
    ranks: tuple[int, int]
    windows: Sequence[Window]


def site_links(cluster: Cluster, sites: Sequence[Sequence[int]]) -> Iterator[SiteLink]:
    """Yields the links between sites that are up only in contact windows."""
    for (first, (a, *_)), (second, (b, *_)) in itertools.combinations(enumerate(sites), 2):
        if contact := cluster.contact(a, b):
            windows = list(itertools.islice(contact.windows(), SHOWN_WINDOWS))
            yield SiteLink((first, second), (a, b), windows)


def explain(link: SiteLink, cluster: Cluster, sizes: Mapping[str | None, float]) -> str:
    """Tells in words and a table whether an update fits the link's windows.

    `sizes` has the bytes of an update under each compression, from the mildest.
    """
    (a, b), names = link.ranks, [cluster.members[rank].name for rank in link.ranks]
    if not (windows := link.windows):
        return f"{names[0]} and {names[1]} are never in contact."
    length = statistics.median(end - start for start, end in windows)
    gaps = [later[0] - earlier[1] for earlier, later in itertools.pairwise(windows)]
    lines = [
        f"{names[0]} and {names[1]}: the first window is after {format_duration(windows[0][0])}. "
        f"The usual one lasts {format_duration(length)}"
        + (f", and the longest gap {format_duration(max(gaps))}." if gaps else ".")
    ]
    usable = length - _CONNECTING_SECONDS - _CONNECTING_TRIPS * cluster.delay_seconds[a, b]
    rows, both = [], dict.fromkeys(sizes, 0.0)
    for pair, ends in (((a, b), names), ((b, a), names[::-1])):
        rows.append([" to ".join(ends), format_rate(cluster.bytes_per_second[pair])])
        for codec, size in sizes.items():
            both[codec] += (seconds := size / _PAYLOAD / cluster.bytes_per_second[pair])
            rows[-1].append(f"{format_duration(seconds)}, {_verdict(seconds, usable)}")
    headings = [f"{codec or 'Exact'} ({format_bytes(size)})" for codec, size in sizes.items()]
    lines.append(format_table(["An update", "Rate", *headings], rows))
    if fitting := [codec for codec, seconds in both.items() if seconds <= usable]:
        choices = " or ".join(map(repr, fitting))
        return "\n".join([*lines, f"A whole merge fits one window with compression={choices}."])
    verdict = _verdict(min(both.values()), usable)
    return "\n".join([*lines, f"With compression={list(sizes)[-1]!r}, a whole merge {verdict}."])


def _verdict(seconds: float, usable_seconds: float) -> str:
    if usable_seconds <= 0:
        return "never ends, since connecting takes the window"
    return (
        "fits"
        if seconds <= usable_seconds
        else f"takes {math.ceil(seconds / usable_seconds)} windows"
    )
