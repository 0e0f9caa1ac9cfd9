"""The file of trained weights that `loftnn train --out` writes."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from loftnn.errors import InputError
from loftnn.files import atomic_write

FORMAT_VERSION = "1"


def prepare_folder(folder: Path) -> None:
    """Makes the folder, and checks before training that the weights can be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if (folder / "model.safetensors").is_dir():
            raise IsADirectoryError(0, "model.safetensors is a folder there")
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another folder."
        ) from None


def write_weights(folder: Path, state: Mapping[str, Tensor], metadata: dict[str, str]) -> Path:
    """Writes model.safetensors into `folder`, and returns its path.

    A tied tensor is stored under each of its names, so that the plain model loads the file.
    """
    tensors, seen = {}, set()
    for name, tensor in state.items():
        tensors[name] = (tensor.clone() if id(tensor) in seen else tensor).contiguous()
        seen.add(id(tensor))
    file = folder / "model.safetensors"
    with atomic_write(file) as partial:
        try:
            save_file(
                tensors, partial, {"format": "pt", "format_version": FORMAT_VERSION, **metadata}
            )
        except SafetensorError as error:
            raise OSError(str(error)) from None
    return file
