"""Exact coding gives back every bit, and refuses what is damaged."""

import contextlib
import math
import secrets
import struct
import time
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from threads import new_node

from loftnn.comm.codecs import size_ratio
from loftnn.comm.zeros import Support
from loftnn.net import coding
from loftnn.net.identity import PeerId
from loftnn.net.link import Link
from loftnn.net.reactor import FRAME_BYTES

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-42, 6e-8]


def bits(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).numpy()


@st.composite
def tensors(draw):
    """Normal values, any bits at all (so NaNs with payloads too), and special values, mixed."""
    seeded, dtype = torch.manual_seed(draw(st.integers(0, 2**32))), draw(st.sampled_from(FLOATS))
    shape = draw(st.lists(st.integers(1, 24), min_size=1, max_size=3))
    noise = torch.randint(256, [math.prod(shape) * dtype.itemsize], dtype=torch.uint8)
    special = torch.tensor(SPECIAL, dtype=dtype)[torch.randint(len(SPECIAL), shape)]
    tensor = torch.randn(shape, generator=seeded).to(dtype)
    for other in (noise.view(dtype).view(shape), special, torch.zeros_like(special)):
        tensor = torch.where(torch.rand(shape) < draw(st.floats(0, 1)), other, tensor)
    return tensor.transpose(0, -1)


@given(tensors())
def test_every_bit_comes_back(tensor):
    frame = bits(tensor)
    code = coding.encode(frame, tensor.itemsize)
    assert np.array_equal(coding.decode(memoryview(code), tensor.itemsize, len(frame)), frame)


@given(tensors())
def test_only_plain_zeros_are_left_out(tensor):
    support = Support.of(tensor)
    values = support.take(tensor)
    assert len(values) == (tensor.ne(0) | tensor.signbit()).sum()
    assert np.array_equal(bits(support.spread(values)), bits(tensor))


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_size_is_what_the_planner_counts_on(dtype):
    frame = bits(
        torch.randn(1 << 16, generator=torch.manual_seed(0), dtype=torch.float64).to(dtype)
    )
    code = coding.encode(frame, dtype.itemsize)
    assert len(code) / len(frame) == pytest.approx(size_ratio(None, dtype, coded=True), abs=0.025)


@given(tensors(), st.data())
def test_a_damaged_code_is_refused(tensor, data):
    frame = bits(tensor)
    code = coding.encode(frame, tensor.itemsize)
    place = data.draw(st.integers(0, len(code) - 1))
    short = code[:place]
    code[place] ^= data.draw(st.integers(1, 255))
    for damaged in (short, code):
        with pytest.raises(ValueError, match="damaged"):
            coding.decode(memoryview(damaged), tensor.itemsize, len(frame))


def test_a_link_refuses_a_bad_frame_before_it_allocates_anything(monkeypatch):
    monkeypatch.setenv("LOFTNN_TOKEN", secrets.token_urlsafe(32))
    sound = coding.encode(np.zeros(FRAME_BYTES, np.uint8), 4)
    huge = coding.encode(np.zeros(64 << 20, np.uint8), 4)
    frames = [
        (huge, 4, 64 << 20),
        (huge, 4, FRAME_BYTES),
        (sound[:-1] + bytes([sound[-1] ^ 1]), 4, 1 << 30),
        (sound + sound, 4, 1 << 30),
        (sound, 2, 1 << 30),
        (sound, 3, 1 << 30),
        (sound, 4, 1 << 40),
        (sound, 0, 1 << 30),
    ]
    arrived = []
    with contextlib.closing(node := new_node(0)):
        callbacks = lambda _, message: arrived.append(message), time.time, print
        link = Link(node, "a", PeerId(1, "a"), "", 5, torch.device("cpu"), *callbacks)

        def take(code, item_bytes, total):
            header = struct.pack("<7Q", 1, 1, 0, len(code), item_bytes, 0, total)
            link._take(memoryview(code), memoryview(header))

        with contextlib.closing(link), monkeypatch.context() as patch:
            patch.setattr(torch, "empty", lambda *_, **__: pytest.fail("a message was allocated"))
            tracemalloc.start()
            for frame in frames:
                with pytest.raises(ValueError, match="damaged"):
                    take(*frame)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            patch.undo()
            take(sound, 4, FRAME_BYTES)
    assert peak < 100_000 and [message.tolist() for message in arrived] == [[0] * FRAME_BYTES]
