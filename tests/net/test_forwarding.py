"""Pairs that cannot dial each other. test_routers.py has the same behind real routers."""

import secrets
import threading
import time

import pytest
import torch
from threads import on_threads

from loftnn.measure.links import probe_links
from loftnn.net.reactor import Reactor


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("LOFTNN_TOKEN", secrets.token_hex(32))


def unreachable(monkeypatch, *ranks, probe=Reactor.probe):
    """Gives what prepares the nodes. A router in front of those ranks refuses every dial."""
    ports = set()

    def filtered(reactor, address, on_open, on_refused, careful):
        if address[1] in ports:
            return reactor.soon(on_refused)
        probe(reactor, address, on_open, on_refused, careful)

    monkeypatch.setattr(Reactor, "probe", filtered)
    return lambda nodes: ports.update(nodes[rank].reactor.port for rank in ranks)


def swap(transport):
    """Between the last two ranks, of which one is later. Gives the rank that forwards, if any."""
    low, high = transport.ranks[-2:]
    with transport.call("swap") as call:
        if call.rank >= low:
            other, values = low + high - call.rank, torch.arange(6_000_000)
            if call.rank == high:
                assert torch.equal(call.receive(other, "first")[0], values)
            call.send(other, "second" if call.rank == high else "first", [values])
            if call.rank == low:
                assert torch.equal(call.receive(other, "second")[0], values)
        call.exchange()
    if call.rank >= low:
        return transport._node.peers[other].connections[-1].via


@pytest.mark.parametrize(("hidden", "via"), [([1], None), ([2], None), ([1, 2], 0)], ids=str)
def test_a_pair_connects_directly_if_either_can_dial_and_else_through_a_third(
    monkeypatch, hidden, via
):
    assert on_threads(3, swap, prepare=unreachable(monkeypatch, *hidden))[1:] == [via, via]


def test_the_probe_measures_the_forwarded_path(monkeypatch):
    def run(transport):
        swap(transport)
        if transport.rank == 0:  # it forwards at 10 MB/s
            for connection in list(transport._node.reactor._incoming.values()):
                if getattr(forward := connection.on_frame, "__name__", "") == "send":
                    connection.on_frame = lambda x, f=forward: f(time.sleep(len(x) / 1e7) or x)
        with transport.call("probing") as call:
            return probe_links(call)[0]

    rates = on_threads(3, run, prepare=unreachable(monkeypatch, 1, 2))[0]
    assert rates[1, 2] < 1.3e7 and rates[2, 1] < 1.3e7


@pytest.mark.faults
def test_a_pair_whose_forwarder_fails_finds_another(monkeypatch):
    failed = threading.Event()

    def run(transport):
        first = swap(transport)
        with transport.call("asking") as call:
            forwarder = call.exchange(first)[-1]
        if transport.rank == forwarder:
            node = transport._node
            node.dialler._forward = lambda *_: None
            for connection in list(node.reactor._incoming.values()):
                if getattr(connection.on_frame, "__name__", "") == "send":
                    node.reactor.soon(connection.close)
            node.reactor.soon(failed.set)
        assert failed.wait(20)
        return first, swap(transport)

    assert set(on_threads(4, run, prepare=unreachable(monkeypatch, 2, 3))[-1]) == {0, 1}


def test_a_forwarder_that_finishes_first_stays_for_the_pair(monkeypatch):
    def run(transport):
        swap(transport)
        with transport.call("last words", piggyback=0) as call:
            while call.rank and not transport._node.peers[0].ended:
                time.sleep(0.01)
            if call.rank:
                call.send(3 - call.rank, "news", [call.rank])
                return call.receive(3 - call.rank, "news")

    assert on_threads(3, run, prepare=unreachable(monkeypatch, 1, 2)) == [None, [2], [1]]


@pytest.mark.faults
def test_a_forwarder_s_end_is_no_death_of_a_peer_whose_address_refuses(monkeypatch):
    hide, nodes, meeting = unreachable(monkeypatch, 1, 2), [], threading.Barrier(3, timeout=20)

    def run(transport):
        assert swap(transport) is None
        peer = transport.rank and transport._node.peers[3 - transport.rank]
        while peer and not peer.address:
            time.sleep(0.01)
        if not meeting.wait():
            hide(nodes)
        meeting.wait()
        if peer:  # an outage, after which only new connections pass, and are refused
            for connection in peer.connections:
                connection.on_frame = connection.on_close = lambda *_: None
            while peer.connections[-1].via != 0:
                time.sleep(0.01)
        meeting.wait()
        if not peer:
            transport._node.dialler._forward = lambda *_: None
            for connection in transport._node.dialler.forwarded:
                transport._node.reactor.soon(connection.close)
        while peer and not (peer.stalled or peer.ended):
            time.sleep(0.01)
        is_dead = peer and peer.ended
        transport.broadcast_error(KeyError(meeting.wait()))
        return is_dead

    assert not any(on_threads(3, run, prepare=nodes.extend))


def test_a_link_between_ranks_that_have_not_talked_needs_no_second_dial(caplog):
    assert on_threads(10, swap)[-1] is None and "dialled again" not in caplog.text
