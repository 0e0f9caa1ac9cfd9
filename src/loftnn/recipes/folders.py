"""Finding the files that a person put into a folder."""

import warnings
from collections.abc import Sequence
from pathlib import Path


def is_visible(name: str) -> bool:
    """Whether a name is neither hidden nor one that a system or Python leaves in folders."""
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__", "desktop.ini")


def visible_files(folder: Path) -> list[Path]:
    """The visible files in a folder, at any depth, in the same order on every system."""
    found = {path.relative_to(folder).parts: path for path in folder.rglob("*") if path.is_file()}
    return [found[parts] for parts in sorted(found) if all(map(is_visible, parts))]


def tell_of_unused(folder: Path, files: Sequence[Path], why: str) -> None:
    """Warns of the files in a data folder that are left out, if there are any."""
    if files:
        names = ", ".join(str(file.relative_to(folder)) for file in files[:3])
        more = f" and {len(files) - 3:,} more" if files[3:] else ""
        text = (
            f"Files in {folder} that are left out, since they {why}: {len(files):,} ({names}{more})"
        )
        warnings.warn(text, stacklevel=2)
