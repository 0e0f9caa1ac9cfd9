"""Calls between ranks that are threads."""

import threading
import time

import pytest
import torch
from threads import on_threads

from loftnn import accelerator
from loftnn.comm.all_reduce import all_reduce
from loftnn.comm.connections import Connections
from loftnn.comm.summand import Summand
from loftnn.errors import InputError, PeerLostError, RankFailedError
from loftnn.net.reactor import FRAME_BYTES


def assorted():
    images = torch.arange(48.0).view(2, 2, 3, 4)
    return [
        images.to(memory_format=torch.channels_last),
        images[:, :, ::2].mT,
        images > 7,
        images.bfloat16(),
        torch.tensor(3),
        torch.ones(1).expand(3, 2),
        torch.empty(0, 4),
        torch.arange(3 * FRAME_BYTES + 5).to(torch.uint8),
        torch.ones(2, dtype=torch.complex64).conj(),
        None,
        2.5,
    ]


@pytest.mark.usefixtures("carrier")
def test_values_arrive_as_they_were_sent():
    def swap(transport):
        transport.slow_peers = [0]  # in one direction
        with transport.call("swap") as call:
            call.send(1 - call.rank, "first", [])
            call.send(1 - call.rank, "second", assorted())
            values = call.receive(1 - call.rank, "second")
            assert call.receive(1 - call.rank, "first") == []
            call.exchange()
        return values

    for values in on_threads(2, swap):
        torch.testing.assert_close(values, assorted(), rtol=0, atol=0)
        assert values[0].is_contiguous(memory_format=torch.channels_last)


def test_a_send_does_not_wait_for_a_gpu_s_copy_and_messages_keep_their_order(monkeypatch):
    copied, waits = threading.Event(), []
    monkeypatch.setattr(accelerator, "queued_work", lambda _: lambda: waits.append(copied.wait(20)))

    def run(transport):
        with transport.call("buckets") as call:
            for number in range(0 if call.rank else 3):
                call.send(1, str(number), [torch.full((8,), number)])
            if not call.rank:
                assert not transport.link(1)._outbox.count
                copied.set()
            found = [call.receive(0, tag)[0].sum().item() for tag in "012" * call.rank]
            return call.exchange(found)[1]

    assert on_threads(2, run) == [[0, 8, 16]] * 2 and waits == [True] * 3


def test_no_memory_on_a_link_s_thread_ends_the_job_at_once(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't allocate memory")

    def run(transport):
        fails = pytest.raises(PeerLostError, match="cannot take a message.*allocate memory")
        with fails, transport.call("stream") as call:
            call.receive(0, "large") if call.rank else call.send(1, "large", [torch.ones(8)])
            call.exchange()

    monkeypatch.setattr(Connections, "_on_message", refuse)
    on_threads(2, run, timeout_seconds=600)


@pytest.mark.parametrize("codec", [None, "bf16", "int8", "int4"])
@pytest.mark.parametrize(
    "route",
    [[[0], [1]], [[2], [0], [1]], [[1, 0, 2]], [[0, 3], [1], [4, 2]], [[n] for n in range(10)]],
    ids=["pair", "ring", "star", "sites", "ten"],
)
def test_all_reduce_gives_every_rank_the_same_bits(route, codec):
    count = sum(map(len, route))
    parts = {length: torch.randn(count, length) for length in (1, 7, 200_003)}

    def run(transport):
        with transport.call("sum") as call:
            sums = [values[call.rank].clone() for values in parts.values()]
            for flat in sums:
                all_reduce(call, route, f"sum {len(flat)}", Summand(flat, codec))
            assert call.exchange(call.rank * 2) == [2 * rank for rank in range(count)]
        return sums

    results = on_threads(count, run)
    tolerance = {"rtol": 0, "atol": (0.5 if codec == "int4" else 0.03) * count} if codec else {}
    expected = [values.sum(0) for values in parts.values()]
    torch.testing.assert_close(results[0], expected, **tolerance)
    torch.testing.assert_close(results, [results[0]] * count, rtol=0, atol=0)


def test_a_failed_call_fails_everywhere_and_its_messages_never_reach_the_next():
    def run(transport):
        kind = ZeroDivisionError if transport.rank == 2 else RankFailedError
        with pytest.raises(kind, match="oops"), transport.call("first") as call:
            if call.rank == 2:
                call.send(1, "value", ["stale"])
                raise ZeroDivisionError("oops")
            call.exchange()
        with transport.call("second") as call:
            if call.rank == 2:
                call.send(1, "value", ["fresh"])
            return call.exchange(call.receive(2, "value") if call.rank == 1 else None)

    assert on_threads(3, run) == [[None, ["fresh"], None]] * 3


def test_a_slow_rank_is_no_timeout():
    def run(transport):
        with transport.call("working") as call:
            time.sleep(4 * transport.rank)
            return call.exchange(call.rank)

    assert on_threads(2, run, timeout_seconds=0.2) == [[0, 1]] * 2


def test_a_wait_for_a_rank_that_answers_but_does_nothing_has_a_deadline_too():
    timed_out = threading.Event()

    def run(transport):
        if transport.rank == 1:
            return timed_out.wait(20)
        message = r"waited for rank 1 \(news\).*anything for 2 s.*TIMEOUT_SECONDS"
        with pytest.raises(PeerLostError, match=message), transport.call("waiting") as call:
            call.receive(1, "news")
        timed_out.set()

    on_threads(2, run, timeout_seconds=0.2)


def test_a_rank_does_not_get_the_message_of_one_that_disagrees_before_the_lowest_tells_why():
    received = []

    def talk(transport):
        if transport.rank == 0:
            time.sleep(1)  # the message is there long before the comparison
        shape = {"the shape": "[4]" if transport.rank == 1 else "[8]"}
        with (
            pytest.raises(InputError, match="Ranks 0 and 1 differ in the shape"),
            transport.call("a step", shape) as call,
        ):
            if call.rank == 1:
                call.send(2, "rows", [torch.ones(4)])
            if call.rank == 2:
                received.append(call.receive(1, "rows"))
            call.exchange()
        transport.barrier("going on")

    on_threads(3, talk)
    assert not received
