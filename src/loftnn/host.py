"""What the operating system tells about this machine and its processes."""

import os
from pathlib import Path


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def peak_resident_bytes(process: int | str = "self") -> int:
    """On Linux. getrusage would also count the peak of the process that started that one."""
    line = Path(f"/proc/{process}/status").read_text(errors="replace").partition("VmHWM:")[2]
    return 1024 * int(line.split()[0]) if line else 0
