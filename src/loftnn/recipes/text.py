"""Text from a file or a folder, the same however it was saved."""

import unicodedata
from pathlib import Path

from loftnn.errors import InputError
from loftnn.files import decode
from loftnn.recipes.folders import tell_of_unused, visible_files

LARGEST_TEXT_BYTES = 1 << 30


def language_reference() -> str:
    """The default text: the Python language reference, which comes with Python."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def read_text(path: Path) -> str:
    """Reads a text file, or a folder's in the order of their names, skipping binary files."""
    files = visible_files(path) if path.is_dir() else [path]
    try:
        if sum(file.stat().st_size for file in files) > LARGEST_TEXT_BYTES:
            raise InputError(
                f"{path} holds over 1 GiB, and the text must fit in memory. Use a part."
            )
        found = {file: decode(file.read_bytes(), file) for file in files}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check --data.") from None
    if not (texts := list(filter(None, found.values()))):
        raise InputError(
            f"{path} holds no text. Give an unpacked text file, or a folder with some."
        )
    tell_of_unused(path, [file for file in files if found[file] is None], "hold no text")
    return unicodedata.normalize("NFC", "".join(text.rstrip("\n") + "\n" for text in texts))
