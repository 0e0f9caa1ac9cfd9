"""Safetensors files: finding a model's, here or on the hub, and one tensor at a time in or out."""

import functools
import itertools
import json
import os
import re
import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from loftnn.errors import InputError
from loftnn.files import PathLike, read_settings
from loftnn.runtime.ownership import Rows
from loftnn.state.transfer import Chunks, chunks_of

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.safetensors)")


class Stored(NamedTuple):
    """A tensor in a file: one `like` it on meta, and a function that reads some of its rows."""

    like: Tensor
    read: Callable[[Rows], Tensor]


def is_hub_name(source: PathLike) -> bool:
    """Whether it could name a model on the hub. A path that exists comes first."""
    return isinstance(source, str) and bool(_HUB_NAME.fullmatch(source))


def download(name: str, online: bool) -> Path:
    """The folder with a hub model's weights. Unless `online`, they must be in the hub's cache."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise InputError(
            f"There is no {name} here. For a model on the hub: pip install 'loftnn[hf]'"
        ) from None

    def fetch(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file, local_files_only=not online))
        except errors.EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{name} is no folder here, and the hub did not give it: {reason} Check the name, "
                "and for a gated model set HF_TOKEN."
            ) from None

    if not (found := fetch(WEIGHTS) or fetch(INDEX)):
        raise InputError(
            f"{name} is no folder here, and the hub did not give its {WEIGHTS}. Check the name and "
            "the connection. For a model without safetensors, save it with transformers first."
        )
    for file in (*(shards_of(found) if found.name == INDEX else ()), "config.json"):
        if not fetch(file) and file != "config.json":
            raise InputError(f"The hub did not give {file} of {name}. Check the connection.")
    fetch("generation_config.json")
    return found.parent


def read_json(file: Path) -> dict[str, Any]:
    """A JSON object beside the weights, which is empty if there is no such file."""
    try:
        return dict(json.loads(read_settings(file))) if file.is_file() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is no JSON object: {error}. Use an unchanged copy.") from None


def shards_of(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    names = set(map(str, files.values())) if isinstance(files, dict) else set()
    if not names or any(name != Path(name).name for name in names):
        raise InputError(f"{index} does not list the files beside it. Use an unchanged copy.")
    return sorted(names)


def read_index(source: Path) -> dict[str, Stored]:
    """The tensors of a file or a folder, by key. It reads no values."""
    found = {}
    for path in _files_in(source) if source.is_dir() else [source]:
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    part = file.get_slice(key)
                    if part.get_dtype() not in DTYPES:
                        raise SafetensorError(f"{key} is quantized, as {part.get_dtype()}")
                    dtype = DTYPES[part.get_dtype()]
                    like = torch.empty(part.get_shape(), dtype=dtype, device="meta")
                    found[key] = Stored(like, functools.partial(_read, path, key))
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"Cannot read {path} as safetensors: {error}. Use a whole, unquantized copy."
            ) from None
    return found


def _files_in(folder: Path) -> list[Path]:
    """The files that transformers would take, or else all. Earlier saves may have left more."""
    has = {name for name in (WEIGHTS, INDEX, "config.json") if (folder / name).is_file()}
    if WEIGHTS in has and len(has) > 1:
        return [folder / WEIGHTS]
    if INDEX in has:
        return [folder / name for name in shards_of(folder / INDEX)]
    if (folder / "adapter_config.json").is_file():
        raise InputError(
            f"{folder} holds an adapter, and no model. Give the model's own weights, or merge the "
            "adapter into them with peft first."
        )
    if not (files := sorted(folder.glob("*.safetensors"))):
        raise InputError(
            f"{folder} holds no safetensors file, and LoftNN unpickles nothing. Give the folder "
            "that save_pretrained wrote, or save the weights as safetensors."
        )
    return files


def _read(path: PathLike, key: str, rows: Rows) -> Tensor:
    # Opened for each tensor, since the pages of an open file count as resident.
    with safe_open(os.fspath(path), "pt") as file:
        value: Tensor = (
            file.get_slice(key)[rows.start : rows.stop] if rows else file.get_tensor(key)
        )
        return value


def write_tensors(
    file: Path, outline: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor | Chunks]]
) -> None:
    """Writes a safetensors file from tensors as they come. Its own library needs all at once.

    `outline` has one like each.
    """
    codes = {dtype: code for code, dtype in DTYPES.items()}
    names = sorted(outline, key=lambda name: -outline[name].element_size())  # keeps each aligned
    ends = [0, *itertools.accumulate(outline[name].nbytes for name in names)]
    spans = dict(zip(names, itertools.pairwise(ends), strict=True))
    header = {
        name: {"dtype": codes[like.dtype], "shape": like.shape, "data_offsets": spans[name]}
        for name, like in outline.items()
    }
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        start = stream.write(struct.pack("<Q", len(text)) + text)
        for name, tensor in tensors:
            like, parts = chunks_of(tensor)
            if name not in spans or like.shape != outline[name].shape:
                raise InputError(f"{name!r} has another shape on the rank that holds it.")
            stream.seek(start + spans.pop(name)[0])
            for part in (part for part in parts if len(part)):
                flat = part.cpu().contiguous().as_strided(part.shape, (1,))
                stream.write(flat.view(torch.uint8).numpy().data)
    assert not spans, f"{min(spans)} never came"
