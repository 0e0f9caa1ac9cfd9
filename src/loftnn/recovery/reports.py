"""What the ranks of a new group tell each other, and which state they can go on from."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from loftnn.comm.call import Call
from loftnn.engine.param_groups import Change
from loftnn.engine.progress import Progress
from loftnn.engine.training_state import Header
from loftnn.graph.state import ModelState
from loftnn.runtime.ownership import Rows
from loftnn.serialization import from_json, to_json
from loftnn.state.transfer import Parts, is_whole


class Report(NamedTuple):
    """Where one rank stands when a new group meets."""

    snapshots: dict[int, tuple[dict[str, list[Rows]], Header | None]]  # what it has, by version
    reached: int  # the highest version that the group must come back to
    journal: list[int]  # the versions from which it can replay a step
    changes: dict[int, list[Change]]  # that its script made to the optimizer, by version
    commands_ended: int | None  # that its script has ended; None for a follower or a newcomer
    failure: str | None  # how the last of them failed
    follows: bool
    closing: bool
    stopping: bool
    new: bool
    saved_version: int  # of the last checkpoint that it knows of
    saved_at: float
    measured: list[int]  # the ranks that its measurements cover


def exchange_reports(call: Call, own: Report) -> list[Report]:
    classes = (Report, Header, Progress, range)
    return list(from_json(call.exchange(to_json(own, classes=classes)), classes=classes))


def newest_whole(
    reports: Sequence[Report], state: ModelState, replayable: bool = True
) -> tuple[Parts, Header] | None:
    """The newest snapshot that the ranks have all of, and from which they can replay every step."""
    target = max(report.reached for report in reports)
    journals = [set(report.journal) for report in reports if replayable and not report.follows]
    for version in sorted({v for report in reports for v in report.snapshots}, reverse=True):
        parts: dict[str, list[tuple[int, Rows]]] = defaultdict(list)
        header = None
        for rank, report in enumerate(reports):
            held, own_header = report.snapshots.get(version, ({}, None))
            header = header or own_header
            for name, found in held.items():
                parts[name] += [(rank, rows) for rows in found]
        if (
            header
            and all(journal >= set(range(version, target)) for journal in journals)
            and all(is_whole(parts[n], state[n]) for n in state.names)
        ):
            return parts, header
    return None


def changes_at(
    reports: Sequence[Report], version: int, commands_ended: int | None = None
) -> list[Change]:
    """What the scripts have set on the optimizer: all, or those that ended that many commands."""
    found = (
        report.changes for report in reports if commands_ended in (None, report.commands_ended)
    )
    return [change for own in found for change in own.get(version, [])]
