"""Caching profiles on disk, by model and kind of device. An unreadable one is measured again."""

import contextlib
import hashlib
import json
from pathlib import Path

import numpy as np

from loftnn.accelerator import autocast_dtype
from loftnn.errors import InputError
from loftnn.files import cache_folder, write_text
from loftnn.measure.blocks import Blocks
from loftnn.measure.devices import kind_of
from loftnn.planning.costs import Timings

FORMAT_VERSION = 2


def cache_file(blocks: Blocks, least_rows: int, most_rows: int) -> Path:
    """The path for a profile. Its name is a hash of the device, the model and the batch's form."""
    state = blocks.state
    loss_fn = blocks.loss[0] if blocks.loss else None
    nodes = blocks.graph.nodes if blocks.graph else []
    operations = [(getattr(node.target, "__name__", ""), str(node.shape)) for node in nodes]
    facts = (
        kind_of(blocks.device),
        state.describe(),
        [(weight.requires_grad, weight.stride()) for weight in state.weights()],
        state.train_modes(),
        [(tensor.dtype, tensor.shape[1:]) for tensor in blocks.sample.tensors],
        autocast_dtype(blocks.device),
        getattr(loss_fn, "__qualname__", type(loss_fn).__name__),
        (operations, state.channels_last, blocks.starts, least_rows, most_rows),
    )
    return cache_folder() / f"profile-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.json"


def load(file: Path, blocks: int) -> Timings | None:
    """The profile in `file`, or None if it is damaged, or of another format or number of blocks."""
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
        data = json.loads(file.read_bytes())
        rows, seconds, rate = (np.array(data[key], float) for key in ("rows", "seconds", "gflops"))
        sound = data["format_version"] == FORMAT_VERSION and seconds.shape == (len(rows), 3, blocks)
        if sound and np.isfinite(seconds).all() and seconds.min() >= 0 and 0 < rate < np.inf:
            return Timings(list(map(int, rows)), seconds, gflops=float(rate))
    return None


def store(file: Path, profile: Timings) -> None:
    fields = {"rows": profile.rows, "seconds": profile.seconds.tolist(), "gflops": profile.gflops}
    with contextlib.suppress(InputError):  # a read-only home only costs time
        write_text(file, json.dumps({"format_version": FORMAT_VERSION, **fields}))
