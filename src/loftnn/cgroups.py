"""The memory limit of a container or of a Slurm job, which Linux keeps in control groups."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
# For each version: the files with limits, the file with the usage, and the part of that usage
# which Linux gives back when it has to.
_FILES = {
    2: (("memory.max", "memory.high"), "memory.current", "inactive_file"),
    1: (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"),
}


def limits() -> Iterator[tuple[int, int]]:
    """Each limit on this process or on a group around it, with the bytes that are free under it."""
    lines = _read(ROOT / "proc/self/cgroup").splitlines() if sys.platform == "linux" else []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_files, usage_file, reclaimable = _FILES[1 if controllers else 2]
        # A container sees its own group at the top, whatever that is called outside.
        for group in (own := Path(name.lstrip("/")), *own.parents):
            folder = ROOT / "sys/fs/cgroup" / ("memory" if controllers else "") / group
            for limit in filter(str.isdecimal, (_read(folder / file) for file in limit_files)):
                counts = dict(
                    line.split()[:2] for line in _read(folder / "memory.stat").splitlines()
                )
                used = int(_read(folder / usage_file) or 0) - int(counts.get(reclaimable, 0))
                yield int(limit), max(0, int(limit) - used)


def _read(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text(errors="replace").strip()
    return ""
