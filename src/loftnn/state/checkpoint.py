"""A checkpoint's folder: safetensors files, and checkpoint.json, which names them.

New files never take an old one's name, and checkpoint.json is replaced last. So the folder holds
one whole checkpoint at any time. Frozen tensors have files of their own, which a later checkpoint
links to.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from loftnn.errors import CheckpointError, NoCheckpointError
from loftnn.files import PathLike
from loftnn.state.transfer import Chunks, Entry, chunks_of
from loftnn.state.weight_files import write_tensors

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"

_INDEX = ("model", "state_dict", "groups", "entries", "files")
_FILE_BYTES = 16 << 20  # or one entry
_LARGEST_MANIFEST_BYTES = 256 << 20
_OWN_FILE = re.compile(r"part-[0-9a-f]{12}-\d+\.(safetensors|json)")


def checked_path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise CheckpointError(f"A checkpoint needs the path of a folder, not {path!r}.")
    return Path(path)


def _folder(path: PathLike) -> Path:
    with contextlib.suppress(OSError):  # reading or writing will tell
        if checked_path(path).is_file():
            raise CheckpointError(f"{path} is a file, and a checkpoint is a folder. Give a folder.")
    return Path(path)


class Writer:
    """Writes one checkpoint. Inside `with`, `add` each entry and then `commit`."""

    def __init__(self, path: PathLike) -> None:
        self._folder, self._prefix = _folder(path), f"part-{uuid.uuid4().hex[:12]}"
        self._waiting: dict[bool, dict[str, list[Chunks]]] = {False: {}, True: {}}  # by frozen
        self._linked: dict[str, str] = {}
        self._entries: dict[str, Any] = {}
        self._files: dict[str, str] = {}
        self._groups: dict[str, int] = {}
        self._committed = False

    def __enter__(self) -> "Writer":
        with self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *_: Any) -> None:
        with contextlib.suppress(OSError):
            for file in self._folder.iterdir():
                mine = file.name.startswith(self._prefix)
                if _OWN_FILE.fullmatch(file.name) and mine != self._committed:
                    file.unlink()

    def add(self, name: str, entry: Entry) -> None:
        """An entry whose facts have a `digest` is frozen."""
        facts, *tensors = entry
        self._index(name, facts, len(tensors))
        waiting = self._waiting["digest" in facts]
        waiting[name] = list(map(chunks_of, tensors))
        size = sum(like.nbytes for found in waiting.values() for like, _ in found)
        if size >= _FILE_BYTES or any(isinstance(tensor, Chunks) for tensor in tensors):
            self._flush(waiting)

    def keep(self, name: str, facts: Mapping[str, Any], earlier: "Reader") -> None:
        """Adds a frozen entry whose tensor is in an earlier checkpoint."""
        if (old := earlier.facts["entries"][name]["file"]) not in self._linked:
            new = self._linked[old] = self._file_name()
            self._files[new] = earlier.facts["files"][old]
            with self._writing():
                try:
                    os.link(earlier.folder / old, self._folder / new)
                except OSError:  # another disk, or one without links
                    _sync(shutil.copyfile(earlier.folder / old, self._folder / new))
        self._index(name, {**facts, "file": self._linked[old]}, 1)

    def _index(self, name: str, facts: Mapping[str, Any], tensors: int) -> None:
        group = self._groups.setdefault(json.dumps(facts["group"]), len(self._groups))
        self._entries[name] = {**facts, "group": group, "tensors": tensors}

    def commit(self, facts: Mapping[str, Any]) -> None:
        for waiting in self._waiting.values():
            self._flush(waiting)
        content = {
            "format_version": FORMAT_VERSION,
            **facts,
            "groups": list(map(json.loads, self._groups)),
            "entries": self._entries,
            "files": self._files,
        }
        partial = self._folder / f"{self._prefix}-0.json"
        with self._writing():
            partial.write_text(json.dumps({**content, "sha256": _seal(content)}), encoding="utf-8")
            _sync(partial)
            _sync(self._folder)
            partial.replace(self._folder / MANIFEST)
            self._committed = True
            _sync(self._folder)

    def _file_name(self) -> str:
        return f"{self._prefix}-{len(self._files)}.safetensors"

    def _flush(self, waiting: dict[str, list[Chunks]]) -> None:
        if waiting:
            file = self._folder / self._file_name()
            tensors = {_key(n, k): t for n, found in waiting.items() for k, t in enumerate(found)}
            with self._writing():
                write_tensors(file, {k: v.like for k, v in tensors.items()}, tensors.items())
                _sync(file)
                self._files[file.name] = _hash(file)
            for name in waiting:
                self._entries[name]["file"] = file.name
            waiting.clear()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise CheckpointError(
                f"Cannot write a checkpoint to the folder {self._folder}: "
                f"{getattr(error, 'strerror', None) or error}. An earlier one there is whole. "
                "Make room, or choose another folder."
            ) from None


class Reader:
    """Reads one checkpoint. Making one checks every byte, and `facts` is then its manifest."""

    def __init__(self, path: PathLike, only_frozen: bool = False) -> None:
        self.folder = _folder(path)
        self.facts = self._manifest()
        needed = {self.facts["entries"][name]["file"] for name in self.frozen()}
        for name, expected in self.facts["files"].items():
            if only_frozen and name not in needed:
                continue
            with self._reading(name):
                if not _OWN_FILE.fullmatch(name) or _hash(self.folder / name) != expected:
                    raise ValueError("it was cut short or altered")

    def facts_without_index(self) -> dict[str, Any]:
        """The manifest, less its long lists of tensors and files."""
        return {key: value for key, value in self.facts.items() if key not in _INDEX}

    def frozen(self) -> dict[str, str]:
        """The digest of each frozen entry."""
        entries = self.facts["entries"].items()
        return {name: facts["digest"] for name, facts in entries if "digest" in facts}

    def entry(self, name: str, most_tensors: int | None = None) -> Entry:
        with self._reading(MANIFEST):
            facts = dict(self.facts["entries"][name])
            file, count = facts.pop("file"), facts.pop("tensors")
            facts["group"] = self.facts["groups"][facts["group"]]
            self.facts["files"][file]
        with self._reading(file), safe_open(self.folder / file, "pt") as stored:
            places = range(count if most_tensors is None else most_tensors)
            return [facts, *(stored.get_tensor(_key(name, place)).clone() for place in places)]

    def _manifest(self) -> dict[str, Any]:
        if not (file := self.folder / MANIFEST).is_file():
            sites = sorted(found.parent.name for found in self.folder.glob(f"site-*/{MANIFEST}"))
            hint = f"Each site has its own, such as {self.folder / sites[0]}." if sites else None
            raise NoCheckpointError(
                f"There is no checkpoint in {self.folder}: it lacks {MANIFEST}. "
                f"{hint or 'Give the folder that trainer.save wrote, on the lowest rank.'}"
            )
        with self._reading(MANIFEST):
            if file.stat().st_size > _LARGEST_MANIFEST_BYTES:
                raise ValueError("it is too large")
            content: dict[str, Any] = dict(json.loads(file.read_bytes()))
            if content["format_version"] > FORMAT_VERSION:
                raise CheckpointError(
                    f"{self.folder} has format_version {content['format_version']}, and this "
                    f"LoftNN reads up to {FORMAT_VERSION}. Upgrade LoftNN."
                )
            if content.pop("sha256") != _seal(content):
                raise ValueError("it was altered")
        return content

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (
            OSError,
            SafetensorError,
            ValueError,
            LookupError,
            TypeError,
            RecursionError,
        ) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise CheckpointError(
                f"The checkpoint in {self.folder} is damaged. {name}: "
                f"{getattr(error, 'strerror', None) or reason}. Use an unchanged copy of the "
                "whole folder."
            ) from None


def read_weights(path: PathLike) -> dict[str, Tensor]:
    """The model's state dict from a checkpoint, on the CPU. It needs no job."""
    reader = Reader(path)
    names = reader.facts["state_dict"]
    tensors = {first: reader.entry(first, 1)[1] for first in set(names.values())}
    return {name: tensors[first] for name, first in names.items()}


def _key(name: str, place: int) -> str:
    return f"{name}/optimizer/{place - 1}" if place else name


def _seal(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _hash(file: Path) -> str:
    found = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            found.update(chunk)
    return found.hexdigest()


def _sync(path: Path) -> None:
    if os.name == "posix":
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
