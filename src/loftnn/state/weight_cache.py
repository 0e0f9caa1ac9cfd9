"""What a rank keeps on its disk of the weights that another has sent it."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from loftnn.errors import InputError
from loftnn.files import atomic_write, cache_folder, write_text
from loftnn.net.packing import digest

FORMAT_VERSION = 1


def key_of(value: Tensor) -> str:
    """The name of a tensor in the cache, which follows from its contents."""
    return _hashed([digest(value), str(value.dtype), list(value.shape)])


def load(key: str) -> Tensor | None:
    """The tensor with that key, or None if it is missing or damaged."""
    with contextlib.suppress(OSError, SafetensorError, KeyError):
        if key_of(value := load_file(_file(key, "safetensors"))["value"]) == key:
            return value
    return None


def store(value: Tensor) -> None:
    file, metadata = _file(key_of(value), "safetensors"), {"format_version": str(FORMAT_VERSION)}
    # A full or read-only disk only costs time.
    with contextlib.suppress(InputError, SafetensorError), atomic_write(file) as partial:
        save_file({"value": value.contiguous()}, partial, metadata)


def remember(topic: Any, facts: Any) -> None:
    """Keeps JSON that this rank was told at the start, for when it rejoins and cannot ask."""
    content = {"format_version": FORMAT_VERSION, "facts": facts}
    with contextlib.suppress(InputError):
        write_text(_file(_hashed(topic), "json"), json.dumps(content))


def recall(topic: Any) -> Any:
    """What was remembered, or None."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads(_file(_hashed(topic), "json").read_bytes())
        return content["facts"] if content["format_version"] == FORMAT_VERSION else None
    return None


def _hashed(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _file(key: str, suffix: str) -> Path:
    return cache_folder() / "weights" / f"{Path(key).name}.{suffix}"
