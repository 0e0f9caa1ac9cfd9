"""Writing a last checkpoint, when the ranks that have the newest state cannot go on."""

from collections.abc import Sequence
from pathlib import Path

from loftnn.configuration import Recovery
from loftnn.engine.checkpointing import facts_for, manifest_for, write
from loftnn.engine.engine import Engine
from loftnn.errors import CheckpointError
from loftnn.recovery.reports import Report, newest_whole
from loftnn.recovery.snapshots import Snapshots
from loftnn.state.checkpoint import RESCUE
from loftnn.state.gathering import gather


def rescue(
    engine: Engine,
    snapshots: Snapshots,
    reports: Sequence[Report],
    recovery: Recovery,
    is_cut_off: bool = False,
) -> str:
    """Every rank of the present group calls this. It gives a line that tells what it has written.

    Ranks that are cut off cannot know whether others go on. They write into a folder of their own,
    and what the others save later counts as newer.
    """
    if not (found := newest_whole(reports, engine.state, replayable=False)):
        return ""
    (parts, header), job = found, engine.job
    steps, lowest = header.progress.steps, job.global_ranks[0]
    is_newer = header.progress.version > max(report.saved_version for report in reports)
    if is_cut_off and not is_newer:
        return ""
    store, given = (
        snapshots.at(header.progress.version).store,
        Path(recovery.rescue or f"loftnn-rescue-{steps}"),
    )
    try:
        with job.call("writing a last checkpoint") as call:
            path, facts = facts_for(
                call, engine, given, header.progress, is_newer and not is_cut_off
            )
            path = path / f"{RESCUE}{lowest}" if is_cut_off else path
            entries = gather(call, parts, engine.state, store.get, engine.budget)
            manifest = manifest_for(engine.state, header, {**facts, "extra": None})
            write(call, path, entries, manifest, keeps_previous=not is_cut_off)
    except CheckpointError as error:
        return f"\n{error}"
    return (
        f"\nRank {lowest} has written the checkpoint of step {steps} to {path}. "
        f"Load {given if is_cut_off else 'it'} in a new job."
    )
