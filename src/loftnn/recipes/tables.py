"""Rows with named columns, from CSV, JSON, JSON Lines and Parquet as people save them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from loftnn.errors import InputError
from loftnn.recipes.text import LARGEST_TEXT_BYTES, read_text

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
_DELIMITERS = ",;\t|"
_SEARCHED_LINES = 20  # for a header below a title
_SPACE = re.compile(r"\s*")


class Row(NamedTuple):
    """The values by their columns' names in lower case. `where` names the file and the line."""

    where: str
    values: dict[str, Any]


def read_rows(file: Path, known: Collection[str]) -> list[Row]:
    """The rows that are not empty. A header is told by one of the `known` columns."""
    suffix = file.suffix.lower()
    if suffix == ".parquet":
        rows = _from_parquet(file)
    elif "json" in suffix:
        rows = _from_json(read_text(file), file)
    else:
        rows = _from_csv(read_text(file), file, known)
    if not (found := [row for row in rows if not all(map(is_empty, row.values.values()))]):
        raise InputError(f"{file} has no rows. Give a file with one example in each row.")
    return found


def is_empty(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _name(column: str) -> str:
    return unicodedata.normalize("NFKC", column).strip().lower()


def _named(where: str, columns: Sequence[str], values: Sequence[Any]) -> Row:
    names = list(map(_name, columns))
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{where}: there are two columns {twice[0]!r}. Rename or remove one.")
    return Row(where, {name: value for name, value in zip(names, values, strict=False) if name})


def _from_csv(text: str, file: Path, known: Collection[str]) -> Iterator[Row]:
    lines = text.split("\n")
    first, delimiter = _header(lines, file, known)
    padded = f"{delimiter} " in lines[first]
    csv.field_size_limit(LARGEST_TEXT_BYTES)
    stream = io.StringIO("\n".join(lines[first:]))
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = first + 1
    try:
        columns = next(reader)
        while not columns[-1].strip():
            columns.pop()
        _named(f"{file}, line {line}", columns, columns)
        line = first + reader.line_num + 1
        for cells in reader:
            where, line = f"{file}, line {line}", first + reader.line_num + 1
            if all(map(is_empty, cells)) or [*map(_name, cells)] == [*map(_name, columns)]:
                continue  # files that were joined repeat their header
            if len(cells) < len(columns) or not all(map(is_empty, cells[len(columns) :])):
                raise InputError(
                    f"{where}: it has {len(cells)} cells, and the header has {len(columns)}. Put "
                    f"quotes around a text that holds {delimiter!r} or a line break."
                )
            yield _named(where, columns, cells)
    except csv.Error as error:
        raise InputError(
            f"{file}, line {line}: its quotes are broken ({error}). Close the quote, and write "
            'one inside a text as "".'
        ) from None


def _header(lines: Sequence[str], file: Path, known: Collection[str]) -> tuple[int, str]:
    """The place of the header among the lines, and its delimiter."""
    filled = (n for n, line in enumerate(lines) if line.strip(f'{_DELIMITERS} "'))
    places = [n for n in filled if not re.fullmatch("sep=.", lines[n])][:_SEARCHED_LINES]
    for place in places:
        splits = {d: [_name(c).strip('"') for c in lines[place].split(d)] for d in _DELIMITERS}
        counts = {d: (sum(c in known for c in cells), len(cells)) for d, cells in splits.items()}
        if counts[delimiter := max(counts, key=counts.__getitem__)][0]:
            if place == places[0]:
                return place, delimiter
            raise InputError(
                f"{file}, line {places[0] + 1}: this is not the header, which seems to be on line "
                f"{place + 1}. Delete the lines above the header."
            )
    place = places[0] if places else 0
    raise InputError(
        f"{file}, line {place + 1}: {lines[place][:80]!r} names none of the columns "
        f"{', '.join(known)}. Put a header with such names into the first line."
    )


def _from_json(text: str, file: Path) -> Iterator[Row]:
    """Objects one after another, or in a list."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while (start := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            is_list = text[start] == "["
            raise InputError(
                f"{file}, line {getattr(error, 'lineno', line) if is_list else line}: this is not "
                f"JSON ({getattr(error, 'msg', 'it is too deep or too long')}). Mend or delete it."
            ) from None
        items = enumerate(value, 1) if isinstance(value, list) else [(0, value)]
        for number, item in items:
            where = f"{file}, item {number}" if number else f"{file}, line {line}"
            if not isinstance(item, dict):
                raise InputError(
                    f'{where}: this is no object. Write each example as one: {{"text": "Hi"}}.'
                )
            yield _named(where, list(item), list(item.values()))
        line += text.count("\n", start, position)


def _from_parquet(file: Path) -> Iterator[Row]:
    import pyarrow
    from datasets import ClassLabel, Features
    from pyarrow import parquet

    try:
        stored = parquet.ParquetFile(file)
        groups = map(stored.metadata.row_group, range(stored.num_row_groups))
        if sum(group.total_byte_size for group in groups) > LARGEST_TEXT_BYTES:
            raise InputError(f"{file} holds over 1 GiB, and must fit in memory. Use a part.")
        table = stored.read()
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {file} as Parquet: {error}. Check --data.") from None
    features = Features.from_arrow_schema(table.schema).items()
    classes = {name: dict(enumerate(f.names)) for name, f in features if isinstance(f, ClassLabel)}
    for number, item in enumerate(table.to_pylist(), 1):
        values = [classes[name].get(v) if name in classes else v for name, v in item.items()]
        yield _named(f"{file}, row {number}", list(item), values)
