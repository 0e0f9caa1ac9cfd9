"""Images and labels in the idx format of MNIST and Fashion-MNIST."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from loftnn.errors import InputError
from loftnn.recipes.folders import visible_files

_NAME = re.compile(r"(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?$", re.I)
_UNSIGNED_BYTES = b"\0\0\x08"


def find_idx(folder: Path) -> dict[tuple[str, str], Path]:
    """Finds the idx files in a folder, by ("train" or "test", "images" or "labels")."""
    found: dict[tuple[str, str], Path] = {}
    for file in visible_files(folder):
        if match := _NAME.search(file.name):
            key = ("train" if match[1].lower() == "train" else "test", match[2].lower())
            first = found.setdefault(key, file)
            if first.name != file.name.removesuffix(".gz") and first is not file:
                raise InputError(f"{first} and {file} are two data sets. Give a folder with one.")
    return found


def read_split(files: dict[tuple[str, str], Path], split: str) -> tuple[Tensor, Tensor]:
    """Reads "train" or "test": the images as [samples, 1, height, width] bytes, and the labels."""
    for part in ("images", "labels"):
        if (split, part) not in files:
            folder = next(iter(files.values())).parent
            raise InputError(f"{folder} has no idx file of {split} {part}. Put it there.")
    images, labels = _read(files[split, "images"], 3), _read(files[split, "labels"], 1)
    if len(images) != len(labels):
        raise InputError(
            f"{files[split, 'images']} has {len(images)} images, but {files[split, 'labels']} has "
            f"{len(labels)} labels. Use files that belong together."
        )
    return images[:, None], labels.long()


def _read(file: Path, dimensions: int) -> Tensor:
    try:
        data = file.read_bytes()
        if data.startswith(b"\x1f\x8b"):  # browsers unpack a download and keep its name
            data = gzip.decompress(data)
        shape = struct.unpack_from(f">{dimensions}I", data, 4)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise InputError(f"Cannot read {file}: {error}. Fetch it again.") from None
    body = bytearray(data[4 + 4 * dimensions :])
    if data[:4] != _UNSIGNED_BYTES + bytes([dimensions]) or not 0 < len(body) == math.prod(shape):
        raise InputError(f"{file} is cut short, or is no idx file of bytes. Fetch it again.")
    return torch.frombuffer(body, dtype=torch.uint8).view(shape)
