"""Reading text files however they were saved, and writing files atomically."""

import codecs
import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from loftnn.errors import InputError

PathLike = str | os.PathLike[str]

_LARGEST_SETTINGS_BYTES = 16 << 20
# UTF-32's little-endian byte order mark begins with UTF-16's, so it comes first.
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes, file: PathLike) -> str | None:
    """Decodes UTF-8, UTF-16 or UTF-32, with plain line ends. Returns None for binary data."""
    encoding = next((name for mark, name in _BOMS if data.startswith(mark)), "utf-8-sig")
    unmarked = encoding == "utf-8-sig" and b"\0" in data
    if unmarked:  # UTF-16 without a mark, or no text at all
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if unmarked or _is_binary(data[:4096].decode("latin-1")):
            return None
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{file} is neither UTF-8 nor UTF-16: see line {line}. Save it as UTF-8."
        ) from None
    if _is_binary(text) or (unmarked and not any(space in text for space in " \n")):
        return None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _is_binary(text: str) -> bool:
    return any(character <= "\x06" for character in text[:4096])


def read_settings(path: PathLike) -> str:
    """Reads a small text file of the user's, such as a cluster file or a plan."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(_LARGEST_SETTINGS_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    text = decode(data, path) if len(data) <= _LARGEST_SETTINGS_BYTES else None
    if text is None:
        raise InputError(f"{path} is no text file of at most 16 MiB. Check the path.")
    return text


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `path` if the block does not raise."""
    target = Path(path)
    partial = target.parent / f".{uuid.uuid4().hex}{target.suffix}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(target)
    except OSError as error:
        raise InputError(
            f"Cannot write {target}: {error.strerror or error}. Choose another place."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_text(path: PathLike, text: str) -> None:
    """Writes UTF-8 text atomically, and makes the folders that are missing."""
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "loftnn"  # noqa: PTH111
    return Path(os.environ.get("LOFTNN_CACHE_DIR") or home)
