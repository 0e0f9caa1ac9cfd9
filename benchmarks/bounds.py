"""The least time that a step could take on a cluster, and the resource that sets it."""

import time

import numpy as np
import torch

from loftnn.comm.codecs import MASK_MAGNITUDE, encode
from loftnn.comm.zeros import Support
from loftnn.net import coding
from loftnn.net.packing import Layout, pack
from loftnn.trees import tensors_in

CODECS = (None, "int8", "int4")
LEAST_WORK = 0.1  # on either side of a useful cut


@torch.no_grad()
def cut_bytes(work):
    """For each codec, the coded bytes of a batch's activations at the cheapest useful cut."""
    values, seconds, cuts = tensors_in(work.batch[0]), [], []
    for unit in work.units.values():
        start = time.thread_time()
        values = tensors_in(unit(*values))
        seconds.append(time.thread_time() - start)
        cuts.append(values)
    done = np.cumsum(seconds) / sum(seconds)
    useful = [
        cut for cut, part in zip(cuts, done, strict=True) if LEAST_WORK <= part <= 1 - LEAST_WORK
    ]
    return {
        codec or "exact": min(sum(coded_bytes(x, codec) for x in cut) for cut in useful)
        for codec in CODECS
    }


def coded_bytes(tensor, codec):
    bitmap = []
    if tensor.min() == 0:  # after a ReLU
        support = Support.of(tensor)
        tensor, bitmap = support.take(tensor), [support.bitmap]
    values = [*bitmap, *encode([tensor], codec, MASK_MAGNITUDE)]
    return len(coding.encode(pack(values).numpy(), Layout.of(values).item_bytes))


def lone_rank(cluster):
    """The best device alone. If only some have the data, it is one of those."""
    members = cluster.members
    return max(range(len(members)), key=lambda rank: (members[rank].data, members[rank].speed))


def bound(cluster, alone_seconds, size_bytes):
    """The larger of the compute limit and the time of those bytes on the slowest link."""
    speeds = [member.speed for member in cluster.members]
    computing = alone_seconds * speeds[lone_rank(cluster)] / sum(speeds)
    sending = size_bytes / cluster.bytes_per_second.min()
    return (
        (min(sending, alone_seconds), "link") if sending > computing else (computing, "processors")
    )
