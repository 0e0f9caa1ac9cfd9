"""A checkpoint's folder: safetensors files, and checkpoint.json, which names them.

New files never take an old one's name, and checkpoint.json is replaced last. So the folder holds
one whole checkpoint at any time. Frozen tensors have files of their own, which a later checkpoint
links to. The one before the last may stay, under previous.json.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from loftnn.errors import CheckpointError, NoCheckpointError
from loftnn.files import PathLike
from loftnn.state.transfer import Chunks, Entry, chunks_of
from loftnn.state.weight_files import write_tensors

FORMAT_VERSION = 1
MANIFEST, PREVIOUS = "checkpoint.json", "previous.json"
RESCUE = "cut-off-rank-"  # and its number: a folder inside that of the checkpoint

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

    def __init__(self, path: PathLike, keeps_previous: bool = False) -> None:
        self._keeps_previous, self._spared = keeps_previous, set[str]()
        self._extremes: dict[str, list[Tensor]] = {}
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
                is_spare = mine != self._committed and file.name not in self._spared
                if _OWN_FILE.fullmatch(file.name) and is_spare:
                    file.unlink()

    def add(self, name: str, entry: Entry) -> None:
        """An entry whose facts have a `digest` is frozen."""
        facts, *tensors = entry
        self._index(name, facts, len(tensors))
        waiting = self._waiting["digest" in facts]
        waiting[name] = [self._watched(name, chunks_of(tensor)) for tensor in tensors]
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

    def _watched(self, name: str, chunks: Chunks) -> Chunks:
        def parts() -> Iterator[Tensor]:
            for part in chunks.parts:
                self._extremes.setdefault(name, []).append(_extremes(part))
                yield part

        return Chunks(chunks.like, parts())

    def _index(self, name: str, facts: Mapping[str, Any], tensors: int) -> None:
        group = self._groups.setdefault(json.dumps(facts["group"]), len(self._groups))
        self._entries[name] = {**facts, "group": group, "tensors": tensors}

    def commit(self, facts: Mapping[str, Any], check: Callable[[], None]) -> None:
        """`check` runs before the folder's checkpoint changes, and raises to leave that."""
        for waiting in self._waiting.values():
            self._flush(waiting)
        content = {
            "format_version": FORMAT_VERSION,
            **facts,
            "groups": list(map(json.loads, self._groups)),
            "entries": self._entries,
            "files": self._files,
        }
        odd = [n for n, found in self._extremes.items() if not _is_sound(content, n, found)]
        content["finite"], earlier = (
            not odd,
            self._earlier(checked=bool(odd) or self._keeps_previous),
        )
        if earlier and earlier.run == facts.get("run") and _place(earlier.facts) > _place(facts):
            raise CheckpointError(
                f"{self._folder} has a later checkpoint of this run, of step "
                f"{earlier.facts['progress']['steps']}, which stays."
            )
        if odd and earlier and earlier.is_finite():
            raise CheckpointError(
                f"{odd[0]!r} or its optimizer state is not finite, so the checkpoint of step "
                f"{earlier.facts['progress']['steps']} in {self._folder} stays. Load that, and "
                "lower the learning rate. To look at this state, save it to another folder."
            )
        partial = self._folder / f"{self._prefix}-0.json"
        with self._writing():
            partial.write_text(json.dumps({**content, "sha256": _seal(content)}), encoding="utf-8")
            _sync(partial)
            check()
            if earlier and self._keeps_previous:
                copy = shutil.copyfile(
                    self._folder / earlier.manifest, partial.with_stem(f"{self._prefix}-1")
                )
                _sync(copy)
                copy.replace(self._folder / PREVIOUS)
                self._spared = set(earlier.facts["files"])
            else:
                (self._folder / PREVIOUS).unlink(missing_ok=True)
            _sync(self._folder)
            partial.replace(self._folder / MANIFEST)
            self._committed = True
            _sync(self._folder)

    def _earlier(self, checked: bool) -> "Reader | None":
        """The folder's last checkpoint that is not damaged."""
        for manifest in (MANIFEST, PREVIOUS):
            with contextlib.suppress(CheckpointError):
                return Reader(self._folder, manifest, None if checked else ())
        return None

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
    """Reads one checkpoint, whose `facts` are its manifest.

    Making one checks every byte, or those of the files that are to be `checked`.
    """

    def __init__(
        self, path: PathLike, manifest: str = MANIFEST, checked: Collection[str] | None = None
    ) -> None:
        self.folder, self.manifest = _folder(path), manifest
        self.facts = self._manifest()
        # The first release named no run, so each of its checkpoints stands for one.
        self.run = str(self.facts.get("run") or _seal(self.facts)[:16])
        self.check(self.facts["files"] if checked is None else checked)

    def is_finite(self) -> bool:
        if "finite" in self.facts:
            return bool(self.facts["finite"])
        with contextlib.suppress(CheckpointError):
            found = ((n, map(_extremes, self.entry(n)[1:])) for n in self.facts["entries"])
            return all(_is_sound(self.facts, name, list(extremes)) for name, extremes in found)
        return False

    def check(self, files: Collection[str]) -> None:
        for name in files:
            expected = self.facts["files"].get(name)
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
        with self._reading(self.manifest):
            facts = dict(self.facts["entries"][name])
            file, count = facts.pop("file"), facts.pop("tensors")
            facts["group"] = self.facts["groups"][facts["group"]]
            self.facts["files"][file]
        with self._reading(file), safe_open(self.folder / file, "pt") as stored:
            places = range(count if most_tensors is None else most_tensors)
            return [facts, *(stored.get_tensor(_key(name, place)).clone() for place in places)]

    def _manifest(self) -> dict[str, Any]:
        if not (file := self.folder / self.manifest).is_file():
            sites = sorted(found.parent.name for found in self.folder.glob(f"site-*/{MANIFEST}"))
            hint = f"Each site has its own, such as {self.folder / sites[0]}." if sites else None
            raise NoCheckpointError(
                f"There is no checkpoint in {self.folder}: it lacks {MANIFEST}. "
                f"{hint or 'Give the folder that trainer.save wrote, on the lowest rank.'}"
            )
        with self._reading(self.manifest):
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


def is_damage(error: CheckpointError) -> bool:
    return " is damaged. " in str(error)


def rescues_in(path: Path) -> list[tuple[Path, str]]:
    """The folder and the manifest of each checkpoint that ranks wrote there when cut off."""
    with contextlib.suppress(OSError):
        return [(file.parent, MANIFEST) for file in sorted(path.glob(f"{RESCUE}*/{MANIFEST}"))]
    return []


def _place(manifest: Mapping[str, Any]) -> tuple[float, int]:
    """Orders the checkpoints of one run."""
    return manifest.get("saved_at", 0.0), manifest["progress"]["steps"]


def _extremes(tensor: Tensor) -> Tensor:
    """The least and the greatest value. Both are NaN if any is."""
    if not (tensor.is_floating_point() and tensor.numel() and tensor.element_size() > 1):
        return torch.zeros(2, device="cpu")
    return torch.stack(torch.aminmax(tensor)).cpu()


def _is_sound(manifest: Mapping[str, Any], name: str, extremes: list[Tensor]) -> bool:
    """A buffer or a frozen parameter may be a mask, and so hold infinity."""
    is_mask = (
        manifest["model"].get(repr(name)) == "a buffer" or "digest" in manifest["entries"][name]
    )
    return not any((x.isnan() if is_mask else ~x.isfinite()).any() for x in extremes)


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
