"""The data of `loftnn finetune`: which files train and which validate, and their labels."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import torch

from loftnn.errors import InputError
from loftnn.recipes import tables
from loftnn.recipes.examples import text_in
from loftnn.recipes.folders import tell_of_unused, visible_files
from loftnn.recipes.tables import Row

_Item = TypeVar("_Item")

_KNOWN = ("text", "label", "prompt", "completion", "messages")
_PADDED = tuple(f"0{digit}" for digit in range(10))  # such a label is a code, and no number
_MOST_HELD_OUT = 500


class Data:
    """The paths for training and perhaps for validation, and their rows if they are tables."""

    def __init__(self, paths: Sequence[Path], must_be_table: bool) -> None:
        self.paths, sets = paths, []
        for path in paths:
            files = visible_files(path) if path.is_dir() else [path]
            found = [file for file in files if file.suffix.lower() in tables.SUFFIXES]
            if found:
                tell_of_unused(path, sorted(set(files) - set(found)), "are no tables")
            sets += (
                _by_purpose(found, path)
                if found
                else [[path] if must_be_table and path.is_file() else []]
            )
        if any(sets) and not all(sets):
            raise InputError("--data and --validation must both be tables, or both be text files.")
        sets = [sets[0], sets[-1]][: len(sets)] if all(sets) else []
        self.rows = [[row for f in files for row in tables.read_rows(f, _KNOWN)] for files in sets]


def _by_purpose(files: Sequence[Path], root: Path) -> list[list[Path]]:
    """A folder's files for training and, if their names say so, those for validation."""
    found = defaultdict(list)
    for file in files:
        words = set(re.findall("[a-z]+", str(file.relative_to(root)).lower()))
        is_validation = words & {"val", "valid", "validation", "dev", "eval"}
        found["validation" if is_validation else "test" if "test" in words else "train"].append(
            file
        )
    held_out = found["validation"] or found["test"]
    return [found["train"], held_out] if found["train"] and held_out else [list(files)]


def split(sets: Sequence[Sequence[_Item]], source: Path) -> tuple[Sequence[_Item], Sequence[_Item]]:
    """Without a set for validation, a tenth is held out."""
    if len(sets) == 1:
        order = torch.randperm(len(sets[0]), generator=torch.Generator().manual_seed(0))
        mixed, count = [sets[0][n] for n in order], min(max(1, len(order) // 10), _MOST_HELD_OUT)
        sets = [mixed[count:], mixed[:count]]
    if not all(sets):
        raise InputError(
            f"{source} gives too few examples to train and to validate. Add some, or change "
            "--max-length: a longer one keeps answers, and a shorter one cuts a text more often."
        )
    return sets[0], sets[1]


def lacks(row: Row, wanted: str) -> InputError:
    return InputError(
        f"{row.where}: the columns are {', '.join(list(row.values)[:10])}, and this model needs "
        f"{wanted}. Rename the columns."
    )


def label_in(row: Row) -> str:
    """A whole number is the same label however it is written."""
    label = unicodedata.normalize("NFKC", text_in(row, "label")).strip()
    if re.fullmatch(r"[-+]?\d{1,15}([.,]0+|(\.\d+)?[eE][-+]?\d\d?)?", label):
        number = float(label.replace(",", "."))
        return str(int(number)) if number.is_integer() and label[:2] not in _PADDED else label
    return label


def checked_labels(rows: Sequence[Row]) -> list[str]:
    first: dict[str, tuple[str, Row]] = {}
    for row in rows:
        label = label_in(row)
        other, where = first.setdefault(label.casefold().rstrip("."), (label, row))
        if other != label:
            raise InputError(
                f"{row.where}: the label {label!r} is {other!r} in {where.where}. Spell them alike."
            )
    last = rows[-1]
    is_alone = first[label_in(last).casefold().rstrip(".")][1] == last
    if is_alone and text_in(last, "text").strip(" :").lower() in ("total", "sum"):
        raise InputError(f"{last.where}: this looks like a total, and no example. Delete that row.")
    if len(first) > max(20, len(rows) // 2):
        raise InputError(
            f"{rows[0].where}: the column label has {len(first):,} values in {len(rows):,} rows, "
            "so it holds no classes. Check the header."
        )
    return [label for label, _ in first.values()]
