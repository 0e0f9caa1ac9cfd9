"""Reading text files however they were saved, and writing files atomically."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from loftnn.errors import InputError

PathLike = str | os.PathLike[str]

_LARGEST_SETTINGS_BYTES = 16 << 20
_TOO_LONG = re.compile(r"(?<![\da-fA-F_])[\da-fA-F_]{400}")


def decode(data: bytes, file: PathLike) -> str | None:
    """Decodes UTF-8, UTF-16 or UTF-32, with plain line ends. Returns None for binary data."""
    try:
        text = data.decode(json.detect_encoding(data)).rstrip("\0")  # a crash can leave padding
    except UnicodeDecodeError as error:
        if _is_binary(data.rstrip(b"\0")[:4096].decode("latin-1")):
            return None
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{file} is neither UTF-8 nor UTF-16: see line {line}. Save it as UTF-8."
        ) from None
    return None if _is_binary(text) else text.replace("\r\n", "\n").replace("\r", "\n")


def _is_binary(text: str) -> bool:
    return "\0" in text or any(character <= "\x06" for character in text[:4096])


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
    if _TOO_LONG.search(text):
        raise InputError(f"{path} has a number of 400 digits or more. Correct it.")
    return text


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `path` if the block does not raise."""
    target = Path(path)
    partial = target.parent / f".{uuid.uuid4().hex}{target.suffix}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        mode = partial.stat().st_mode  # by the umask, which safetensors ignores
        yield partial
        partial.chmod(mode)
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
