"""The contract that both carriers of tensors keep. test_outages.py cuts real links under both."""

import os
import signal
import threading
import time

import psutil
import pytest
import torch
from frames import at_next_frame
from ranks import on_ranks
from threads import on_threads

from loftnn import ProcessConfiguration
from loftnn.comm.job import Job
from loftnn.errors import PeerLostError, RankFailedError
from loftnn.net import link as links
from loftnn.net.link import Link
from loftnn.net.outbox import WINDOW_BYTES
from loftnn.net.reactor import FRAME_BYTES

pytestmark = pytest.mark.usefixtures("carrier")


def new_job():
    return Job(ProcessConfiguration.from_env(), torch.device("cpu"))


def numbers(seed, count=3 * FRAME_BYTES):
    return torch.rand(count, generator=torch.Generator().manual_seed(seed))


def test_a_send_returns_while_the_peer_is_busy_elsewhere():
    sent = threading.Event()

    def run(transport):
        with transport.call("flood") as call:
            if call.rank == 0:
                for number in range(40):
                    call.send(1, str(number), [torch.full((FRAME_BYTES // 4,), number)])
                sent.set()
            else:
                assert sent.wait(20)
                assert all((call.receive(0, str(n))[0] == n).all() for n in range(40))
            call.exchange()

    on_threads(2, run)


@pytest.mark.parametrize("size", [FRAME_BYTES // 4, 4 * FRAME_BYTES])
def test_paced_messages_pile_up_on_neither_side_of_a_reader_that_is_busy(size):
    count, sent, stalled = 3 * WINDOW_BYTES // size, [], threading.Event()

    def run(transport):
        with transport.call("moving") as call:
            for number in range(count):
                if call.rank == 0:
                    if transport.link(1).unacknowledged_bytes > WINDOW_BYTES:
                        stalled.set()
                    call.send(1, str(number), [torch.full((size // 4,), float(number))], paced=True)
                    sent.append(number)
                else:
                    assert stalled.wait(20)
                    assert (len(sent) - number) * size <= WINDOW_BYTES + 3 * size
                    assert sum(tag.isdecimal() for *_, tag in list(transport.mailbox._items)) <= 1
                    assert (call.receive(0, str(number))[0] == number).all()
            call.exchange()

    on_threads(2, run)


def test_a_paced_message_that_a_failed_call_never_reads_holds_up_no_later_one():
    def run(transport):
        with pytest.raises((KeyError, RankFailedError)), transport.call("moving") as call:
            if call.rank == 1:
                call.receive(0, "first")
                raise KeyError
            for tag in ("first", "second", "third"):
                call.send(1, tag, [torch.ones(5)], paced=True)
            call.exchange()
        with transport.call("next") as call:
            call.send(1 - call.rank, "news", [call.rank])
            return call.exchange(call.receive(1 - call.rank, "news"))

    assert on_threads(2, run) == [[[1], [0]]] * 2


def test_a_link_is_rebuilt_alone_and_loses_and_repeats_nothing():
    payloads = [torch.randn(700_000 * (n % 3)) for n in range(24)]

    def run(transport):
        with transport.call("stream") as call:
            peers = [1, 2] if call.rank == 0 else [0]
            for number, payload in enumerate(payloads):
                for peer in peers:
                    call.send(peer, str(number), [payload])
                if number % 6 == 5:
                    assert torch.equal(
                        call.receive(peers[0], str(number - 4))[0], payloads[number - 4]
                    )
                    if call.rank == 0:
                        transport.link(1).reconnect()
            for number, payload in enumerate(payloads):
                for peer in peers:
                    if number % 6 != 1 or peer != peers[0]:
                        assert torch.equal(call.receive(peer, str(number))[0], payload)
            for peer in peers:
                transport.await_receipts(transport.calls, peer)
            call.exchange()

    on_threads(3, run)


@pytest.mark.faults
def test_messages_outlast_a_peer_that_falls_silent_in_mid_transfer():
    @on_ranks(2)
    def _(rank):
        transport = new_job().transport
        with transport.call("stream") as call:
            if rank:
                at_next_frame(lambda: os.kill(os.getpid(), signal.SIGSTOP))
            pids = call.exchange(os.getpid())
            for number in range(0 if rank else 6):
                call.send(1, str(number), [numbers(number)])
            if not rank:
                while not transport._node.peers[1].stalled:
                    time.sleep(0.01)
                os.kill(pids[1], signal.SIGCONT)
            for number in range(6 * rank):
                assert torch.equal(call.receive(0, str(number))[0], numbers(number))
            call.exchange()


@pytest.mark.faults
@pytest.mark.parametrize("victim", [0, 1], ids=["the sender", "the receiver"])
def test_a_peer_s_death_in_mid_transfer_ends_the_wait(victim):
    @on_ranks(2, dying=[victim], TIMEOUT_SECONDS="600")
    def _(rank):
        transport = new_job().transport
        dies = pytest.raises(PeerLostError, match=f"Rank {victim} died")
        with dies, transport.call("stream") as call:
            pid = call.exchange(os.getpid())[victim]
            if rank:
                at_next_frame(lambda: (os.kill(pid, signal.SIGKILL), time.sleep(0.2)))
            call.exchange()
            call.receive(0, "all") if rank else call.send(1, "all", [numbers(0, 20_000_000)])
            call.exchange()


def test_closing_delivers_what_is_under_way_and_leaves_no_thread_or_socket():
    def holdings():
        return threading.active_count(), psutil.Process().num_fds()

    def run(transport):
        with transport.call("last words", piggyback=0) as call:
            if call.rank == 0:
                return call.send(1, "all", [numbers(0, 8_000_000)])
            assert torch.equal(call.receive(0, "all")[0], numbers(0, 8_000_000))
            with pytest.raises(PeerLostError, match="Rank 0 left while rank 1 still needed it"):
                call.receive(0, "more")

    @on_ranks(1)
    def _(_):
        before = holdings()
        on_threads(2, run)
        while holdings() != before:  # a probe may still be ending
            time.sleep(0.01)


def test_a_link_goes_on_after_a_late_receipt_for_what_it_is_sending_again(monkeypatch):
    held, acknowledge = [], Link.acknowledge
    monkeypatch.setattr(Link, "acknowledge", lambda link, anyway=False: held.append(link))

    def run(transport):
        with transport.call("stream") as call:
            first = numbers(0, 3_000_000)
            call.receive(0, "first") if call.rank else call.send(1, "first", [first])
            call.exchange()
            if call.rank == 0:
                (link := transport.link(1)).reconnect()
                while not link._is_up:
                    time.sleep(0.001)
                link.hear({"received": max(end._frames_received for end in held)})
                monkeypatch.setattr(Link, "acknowledge", acknowledge)
                call.send(1, "second", [7])
            return call.exchange(call.rank and call.receive(0, "second"))[1]

    assert on_threads(2, run) == [[7], [7]]


@pytest.mark.faults
@pytest.mark.parametrize("epochs", [1, 99], ids=["once", "for good"])
def test_frames_that_vanish_beside_live_heartbeats_are_sent_again(monkeypatch, caplog, epochs):
    take = Link._take
    monkeypatch.setattr(links, "_STUCK_SECONDS", 0.5)
    monkeypatch.setattr(Link, "_take", lambda link, *x: link._epoch >= epochs and take(link, *x))

    def run(transport):
        with transport.call("stream") as call:
            found = call.receive(0, "news") if call.rank else call.send(1, "news", [7])
            return call.exchange(found)[1]

    if epochs == 1:
        assert on_threads(2, run) == [[7], [7]]
    else:
        with pytest.raises(PeerLostError, match="link from rank 0 to rank 1 .* lower the MTU"):
            on_threads(2, run, timeout_seconds=2)
    assert "heartbeats pass. It is dialled again" in caplog.text


def test_a_reader_that_is_busy_is_no_dead_connection(monkeypatch, caplog):
    monkeypatch.setattr(links, "_STUCK_SECONDS", 1.5)

    def run(transport):
        with transport.call("moving") as call:
            time.sleep(2.5 * call.rank)
            for tag in "ab":
                call.receive(0, tag) if call.rank else call.send(1, tag, [7], paced=True)
            call.exchange()

    on_threads(2, run)
    assert "dialled again" not in caplog.text
