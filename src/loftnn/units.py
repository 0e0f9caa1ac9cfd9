"""Parsing quantities with units, and formatting them."""

import math
import re
from collections.abc import Iterable, Sequence

_QUANTITY = re.compile(r"\s*\+?((?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(.*?)\s*", re.I)
_LARGEST = 1e18
_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4, "kilo": 1, "mega": 2, "giga": 3, "tera": 4}
_PREFIX = r"(kilo|mega|giga|tera|[kmgt]?)(i?)\s*"
_SIZE = re.compile(_PREFIX + r"(b|bytes?|)", re.I)
_RATE = re.compile(_PREFIX + r"(bits?|bytes?|b)(\s*(?:/|per)\s*s(?:ec(?:ond)?)?|ps|)", re.I)
_SECONDS = {
    **dict.fromkeys(("us", "\N{GREEK SMALL LETTER MU}s", "usec", "microsecond"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millisecond"), 1e-3),
    **dict.fromkeys(("s", "sec", "second"), 1.0),
    **dict.fromkeys(("min", "minute"), 60.0),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
    **dict.fromkeys(("d", "day"), 86400.0),
}


def _split(text: object, example: str) -> tuple[float, str]:
    match = _QUANTITY.fullmatch(text) if isinstance(text, str) and len(text) < 100 else None
    if not match or not match[2] or not math.isfinite(number := float(match[1].replace("_", ""))):
        raise ValueError(f'{text!r} is no number with a unit. Write it like "{example}"')
    return number, match[2]


def _scaled(number: float, match: re.Match[str], text: object) -> float:
    if not number:
        raise ValueError(f"{text!r} must be above 0")
    return _bounded(number * (1024 if match[2] else 1000) ** _PREFIXES[match[1].lower()], text)


def _bounded(value: float, text: object) -> float:
    if value > _LARGEST:
        raise ValueError(f"{text!r} is too large. The most is 1e18 bytes or seconds")
    return float(value)


def parse_bytes(text: object) -> int:
    """Parses a size such as "2 GiB". Memory is never in bits, so letter case does not matter."""
    number, unit = _split(text, "2 GiB")
    if not (match := _SIZE.fullmatch(unit)):
        raise ValueError(f'{text!r} is no size. Write it like "2 GiB" or "1.5 GB"')
    return math.ceil(_scaled(number, match, text))


def parse_bytes_per_second(text: object) -> float:
    """Parses a rate such as "100 Mbit/s", and refuses one that could be either bits or bytes."""
    number, unit = _split(text, "100 Mbit/s")
    match = _RATE.fullmatch(unit)
    if not match or (match[3] in "bB" and not match[4]):
        raise ValueError(f'{text!r} is no rate. Write it like "100 Mbit/s" or "12.5 MB/s"')
    # Where all letters have one case, the b says nothing. Only "mbps" always means bits.
    one_case = unit.isupper() or (unit.islower() and match[4] != "ps")
    if match[3] in "bB" and one_case:
        raise ValueError(
            f'{text!r} may be bits or bytes. Write it like "100 Mbit/s" or "12.5 MB/s"'
        )
    in_bits = match[3] == "b" or match[3].lower().startswith("bit")
    return _scaled(number, match, text) / (8 if in_bits else 1)


def parse_seconds(text: object) -> float:
    number, unit = _split(text, "25 ms")
    unit = unit.casefold()
    if not (factor := _SECONDS.get(unit) or _SECONDS.get(unit.removesuffix("s"))):
        raise ValueError(f'{text!r} is no time. Write it like "25 ms" or "0.6 s"')
    return _bounded(number * factor, text)


def parse_degrees(text: object) -> float:
    negative = isinstance(text, str) and text.strip()[:1] in ("-", "\N{MINUS SIGN}")
    number, unit = _split(str(text).strip()[1:] if negative else text, "48.1 deg")
    if unit.casefold() not in ("deg", "degree", "degrees", "\N{DEGREE SIGN}"):
        raise ValueError(
            f'{text!r} is no angle. Write it like "48.1 deg", or "-70 deg" for south and west'
        )
    return -number if negative else number


def dtype_name(dtype: object) -> str:
    """A dtype's name as an attribute of torch, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def printable(text: str) -> str:
    """Replaces control characters, so that text from a user's files cannot steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{2 if unit == 'GiB' else int(unit != 'B' and count < 10)}f} {unit}"
        count /= 1024
    return f"{count:.2f} TiB"


def format_rate(bytes_per_second: float) -> str:
    if math.isinf(bytes_per_second):
        return "unlimited"
    bits = float(f"{8 * bytes_per_second:.3g}")
    power = min(4, max(0, int(math.log10(bits) // 3)))
    return f"{bits / 1000**power:g} {['', 'k', 'M', 'G', 'T'][power]}bit/s"


def format_seconds(seconds: float) -> str:
    """Formats a short time, in seconds or milliseconds."""
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def format_duration(seconds: float) -> str:
    """Formats a long time, in seconds, minutes or hours."""
    for unit, size in (("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.3g} s"


def format_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (headings, *rows))


def format_ranks(ranks: Iterable[int]) -> str:
    """Formats ranks for a message: 'rank 1', or 'ranks 1, 2 and 5'."""
    *rest, last = sorted(ranks)
    if len(rest) > 8:
        return f"ranks {', '.join(map(str, rest[:5]))} and {len(rest) - 4} more"
    return f"ranks {', '.join(map(str, rest))} and {last}" if rest else f"rank {last}"
