"""Quantities as text."""

from collections.abc import Iterable


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def format_ranks(ranks: Iterable[int]) -> str:
    """'rank 1', or 'ranks 1, 2 and 5'."""
    *rest, last = sorted(ranks)
    return f"ranks {', '.join(map(str, rest))} and {last}" if rest else f"rank {last}"
