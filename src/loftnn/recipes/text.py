"""Text from a file or a folder, the same however it was saved."""

import codecs
import unicodedata
from pathlib import Path

from loftnn.errors import InputError
from loftnn.recipes.files import visible_files

LARGEST_TEXT_BYTES = 1 << 30

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def language_reference() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def read_text(path: Path) -> str:
    """A folder gives its text files in the order of their names. Other files are passed over."""
    files = visible_files(path) if path.is_dir() else [path]
    try:
        if sum(file.stat().st_size for file in files) > LARGEST_TEXT_BYTES:
            raise InputError(
                f"{path} holds over 1 GiB, and the text must fit in memory. Use a part."
            )
        texts = [text for file in files if (text := _decode(file.read_bytes(), file))]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check --data.") from None
    if not texts:
        raise InputError(
            f"{path} holds no text. Give an unpacked text file, or a folder with some."
        )
    return "".join(text.rstrip("\n") + "\n" for text in texts)


def _decode(data: bytes, file: Path) -> str | None:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    unmarked = encoding == "utf-8-sig" and b"\0" in data
    if unmarked:  # UTF-16 without a mark, or no text at all
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if unmarked or _is_binary(data.decode("latin-1")):
            return None
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{file} is neither UTF-8 nor UTF-16: see line {line}. Save it as UTF-8."
        ) from None
    if _is_binary(text) or (unmarked and not any(space in text for space in " \n")):
        return None
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _is_binary(text: str) -> bool:
    return any(character <= "\x06" for character in text[:4096])
