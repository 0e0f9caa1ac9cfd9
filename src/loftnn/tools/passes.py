"""A picture of the contact windows between sites."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from loftnn.cluster import Cluster
from loftnn.planning.windows import SiteLink
from loftnn.tools.figures import COLOURS, escape_math, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw_passes(links: Sequence[SiteLink], cluster: Cluster) -> "Figure":
    """Draws the contact windows of each link as a row of bars over time."""
    ends = [found.windows[-1][1] for found in links if found.windows]
    end = max(ends, default=1.0)
    unit, seconds = (
        ("Hours", 3600) if end > 10800 else ("Minutes", 60) if end > 180 else ("Seconds", 1)
    )
    figure = new_figure(9, 1.1 + 0.5 * len(links))
    axes = figure.subplots()
    for row, found in enumerate(links):
        bars = [(start / seconds, (stop - start) / seconds) for start, stop in found.windows]
        axes.broken_barh(bars, (row - 0.3, 0.6), color=COLOURS[row % len(COLOURS)])
    labels = [escape_math(" and ".join(cluster.members[r].name for r in c.ranks)) for c in links]
    axes.set_yticks(range(len(links)), labels)
    axes.set(
        xlim=(0, end / seconds), xlabel=f"{unit} from the start", title="The first contact windows"
    )
    axes.set_ylim(len(links) - 0.5, -0.5)
    return figure
