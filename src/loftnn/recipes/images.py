"""Labelled images from a folder: one subfolder for each class, or idx files."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from loftnn.errors import InputError
from loftnn.recipes.folders import is_visible, tell_of_unused, visible_files
from loftnn.recipes.idx import find_idx, read_split

_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
_VALIDATION_FOLDERS = ("val", "valid", "validation", "test")
_LARGEST_SIDE = 224
_KEPT_IN_MEMORY_BYTES = 512 << 20


@dataclass(frozen=True)
class Images:
    """A set of labelled images, which are read on demand.

    `read` takes some of the sample `numbers`, and gives [samples, channels, height, width] bytes.
    """

    read: Callable[[Tensor], Tensor]
    numbers: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, places: Tensor) -> "Images":
        return replace(self, numbers=self.numbers[places], labels=self.labels[places])

    def batch(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """The images at those indices, as three channels from -1 to 1, and their labels."""
        pixels = self.read(self.numbers[places]).float() / 127.5 - 1
        return pixels.expand(-1, 3, -1, -1).contiguous(), self.labels[places]


def read_images(folder: Path, side: int | None) -> tuple[Images, Images, list[str]]:
    """Reads a training set, a validation set and the names of the classes from a folder.

    Without validation images, a tenth of the others is held out.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is no folder. Give --data a folder of images or of idx files.")
    sets, classes = _from_idx(folder, side) or _from_folders(folder, side)
    if len(sets) == 1:
        order = torch.randperm(len(sets[0]), generator=torch.Generator().manual_seed(0))
        held_out = max(1, len(order) // 10)
        sets = [sets[0].subset(order[held_out:]), sets[0].subset(order[:held_out])]
    if len(classes) < 2 or len(sets[0]) < 2:
        raise InputError(
            f"{folder} is too small (classes: {len(classes)}, images: {len(sets[0])}). "
            "It needs two or more of both: put the images of each class into their own subfolder."
        )
    return sets[0], sets[1], classes


def _from_idx(folder: Path, side: int | None) -> tuple[list[Images], list[str]] | None:
    if not (files := find_idx(folder)):
        return None

    def images(split: str) -> Images:
        pixels, labels = read_split(files, split)

        def read(numbers: Tensor) -> Tensor:
            chosen = pixels[numbers]
            return functional.interpolate(chosen, side, mode="bilinear") if side else chosen

        return Images(read, torch.arange(len(labels)), labels)

    sets = [images(split) for split in dict.fromkeys(("train", *(split for split, _ in files)))]
    return sets, [str(n) for n in range(1 + max(int(found.labels.max()) for found in sets))]


def list_images(folder: Path) -> list[dict[str, list[Path]]]:
    """The files of each class for training and, if the folder has them, for validation."""
    if not folder.is_dir():
        raise InputError(f"{folder} is no folder. Give one with a subfolder for each class.")
    inside = {child.name.lower(): child for child in folder.iterdir() if child.is_dir()}
    roots = [folder]
    if "train" in inside and any(child.is_dir() for child in inside["train"].iterdir()):
        roots = [inside["train"], *(inside[name] for name in _VALIDATION_FOLDERS if name in inside)]
    listings = [listing for listing in map(_by_class, roots) if listing][:2]
    if not listings:
        raise InputError(
            f"{folder} holds no images in subfolders. Put the images of each "
            "class into a subfolder of their own."
        )
    if unknown := sorted(set(listings[-1]) - set(listings[0])):
        raise InputError(
            f"The validation images have the class {unknown[0]!r}, and the training images do "
            "not. Name the class folders alike in both."
        )
    used = {file for listing in listings for files in listing.values() for file in files}
    unused = [file for file in visible_files(folder) if file not in used]
    tell_of_unused(folder, unused, "are no images of a known kind in a class's folder")
    return listings


def _from_folders(folder: Path, side: int | None) -> tuple[list[Images], list[str]]:
    listings = list_images(folder)
    classes = list(listings[0])
    side = side or min(_LARGEST_SIDE, *_size(listings[0][classes[0]][0]))
    sets = []
    for listing in listings:
        files = [file for found in listing.values() for file in found]
        labels = [classes.index(name) for name, found in listing.items() for _ in found]
        sets.append(Images(_reader(files, side), torch.arange(len(files)), torch.tensor(labels)))
    return sets, classes


def _by_class(root: Path) -> dict[str, list[Path]]:
    folders = sorted(path for path in root.iterdir() if path.is_dir() and is_visible(path.name))
    found = {
        folder.name: [file for file in visible_files(folder) if file.suffix.lower() in _SUFFIXES]
        for folder in folders
    }
    return {name: files for name, files in found.items() if files}


def _reader(files: Sequence[Path], side: int) -> Callable[[Tensor], Tensor]:
    def decode(numbers: Tensor) -> Tensor:
        return torch.stack([_decode(files[number], side) for number in numbers.tolist()])

    if len(files) * 3 * side * side <= _KEPT_IN_MEMORY_BYTES:
        return decode(torch.arange(len(files))).__getitem__
    for file in files:
        check_image(file)
    return decode


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"The image {file} is broken ({error}). Replace or remove it.") from None


def _size(file: Path) -> tuple[int, int]:
    with _opened(file) as image:
        return image.size


def check_image(file: Path) -> Path:
    """Raises if its header is broken. Most broken files show there, and so before training."""
    with _opened(file) as image:
        is_wide = image.mode in ("I", "F")
    if is_wide:
        read_image(file)
    return file


def read_image(file: Path) -> Image.Image:
    """The image in RGB, the right way up, and on white where it is transparent."""
    with _opened(file) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode[0] in "IF":  # 16 bits or floats, which convert() would clip
            values, white = np.array(image), 1 if image.mode == "F" else 65535
            if not ((values >= 0) & (values <= white)).all():
                raise InputError(
                    f"The image {file} has values outside 0 to {white}, so it is unclear which is "
                    "white. Save it with 8 or 16 bits."
                )
            image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
        image = image.convert("RGBA")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _decode(file: Path, side: int) -> Tensor:
    square = ImageOps.fit(read_image(file), (side, side))
    return torch.from_numpy(np.array(square)).permute(2, 0, 1)
