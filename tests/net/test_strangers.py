"""What reaches a rank's ports from outside the job leaves the training as it was."""

import contextlib
import copy
import json
import random
import resource
import secrets
import select
import socket
import struct
import threading
import time

import models
import psutil
import torch
import zmq
from fuzzing import odd_bytes, odd_json, odd_value
from models import build
from ranks import on_ranks
from reference import check_step, plan_of, trainer_for
from threads import new_node

import loftnn
from loftnn.comm.lobby import Hosting, Lobby
from loftnn.net import link as links
from loftnn.net.dialling import VERSION
from loftnn.net.keys import Keys
from loftnn.net.reactor import FRAME_BYTES

TOKEN = "0123456789abcdef" * 4
ZMTP = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")


def listening():
    found = psutil.Process().net_connections()
    return [tuple(entry.laddr) for entry in found if entry.status == psutil.CONN_LISTEN]


def undisturbed(disturb, most_bytes=100 << 20, **variables):
    """Each of two ranks calls `disturb` with its node, between and during exact steps."""

    @on_ranks(2, **variables)
    def _(rank):
        task = build(models.mlp)
        twin = copy.deepcopy(task.model)
        with trainer_for(task, plan_of([2], [[1], [1]], 2), recovery=loftnn.Recovery()) as trainer:
            check_step(task, trainer, twin)
            job, before = trainer._engine.job, psutil.Process().memory_info().rss
            with disturb(job.rendezvous.node):
                for _ in range(3):
                    check_step(task, trainer, twin)
                assert psutil.Process().memory_info().rss < before + most_bytes
            check_step(task, trainer, twin)
            assert trainer.ranks == [0, 1] and job.membership._round == 0


def send_raw(address, data):
    stray = socket.create_connection(address)
    with contextlib.suppress(OSError):
        stray.sendall(data)
    return stray


@contextlib.contextmanager
def dealer(node, server=None, client=None):
    with zmq.Context() as context, context.socket(zmq.DEALER) as end:
        end.linger, end.sndtimeo = 200, 200
        if server:
            end.curve_serverkey, (end.curve_publickey, end.curve_secretkey) = server, client
        end.connect(f"tcp://127.0.0.1:{node.reactor.port}")
        yield end


def greeting(node, rank=7):
    own = {"identity": [rank, secrets.token_hex(4)], "address": ["127.0.0.1", node.reactor.port]}
    return json.loads(node.dialler.greeting(node.identity.global_rank)) | own


def test_a_local_job_listens_on_loopback_and_junk_on_its_ports_changes_nothing():
    @contextlib.contextmanager
    def disturb(node):
        assert len(listening()) >= 3 and {host for host, _ in listening()} == {"127.0.0.1"}
        for address in listening():
            for junk in (b"", b"GET / HTTP/1.1\r\n\r\n", bytes(range(256)) * 64, b"\xff" * 12):
                send_raw(address, junk).close()
        with dealer(node) as end:
            end.send_json({**greeting(node), "job": "another"})
            yield
        assert 7 not in node.peers

    undisturbed(disturb)


def test_a_secured_rank_has_one_port_which_wants_both_keys():
    @contextlib.contextmanager
    def disturb(node):
        assert listening() == [("127.0.0.1", node.reactor.port)]
        assert not torch.distributed.is_initialized()
        right, wrong = Keys.of(TOKEN), Keys.of(TOKEN[::-1])
        with contextlib.ExitStack() as stack:
            pairs = [(), (wrong.server[0], right.client), (right.server[0], wrong.client)]
            pairs, ends = [*pairs, (right.server[0], right.client)], []
            for rank, keys in enumerate(pairs, 4):
                ends.append(end := stack.enter_context(dealer(node, *keys)))
                end.linger = 0
                with contextlib.suppress(zmq.Again):  # it has been turned away already
                    end.send_json(greeting(node, rank))
            assert ends[-1].poll(20_000)
            yield
            assert not any(end.poll(0) for end in ends[:-1]) and not node.peers.keys() & {4, 5, 6}

    undisturbed(disturb, LOFTNN_TOKEN=TOKEN)


def test_a_thousand_idle_or_greedy_connections_cost_little():
    @contextlib.contextmanager
    def disturb(node):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2
        )
        address, before = ("127.0.0.1", node.reactor.port), psutil.Process().num_fds()
        largest = ZMTP + struct.pack(">BQ", 6, FRAME_BYTES) + bytes(FRAME_BYTES - 1)
        kinds = [b"", ZMTP, ZMTP + struct.pack(">BQ", 6, 1 << 40), largest]
        strays = [send_raw(address, b"") for _ in range(1000)]
        strays += [send_raw(address, kinds[number % 4]) for number in range(1000)]
        yield
        assert psutil.Process().num_fds() < before + len(strays) + 200

    undisturbed(disturb, LOFTNN_TOKEN=TOKEN)


def recorded(node):
    """The bytes with which a rank of the job greets that node, from a proxy between them."""
    capture, keys = bytearray(), Keys.of(TOKEN)
    with (
        socket.create_server(("127.0.0.1", 0)) as proxy,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as end,
    ):
        end.curve_serverkey = keys.server[0]
        end.curve_publickey, end.curve_secretkey = keys.client
        end.connect(f"tcp://127.0.0.1:{proxy.getsockname()[1]}")
        end.send_json(greeting(node))
        with proxy.accept()[0] as near, send_raw(("127.0.0.1", node.reactor.port), b"") as far:
            while not end.poll(0):
                for source in select.select([near, far], [], [], 0.01)[0]:
                    (far if source is near else near).sendall(data := source.recv(65536))
                    capture += data * (source is near)
    return bytes(capture)


def test_a_replayed_or_damaged_capture_gets_nowhere():
    @contextlib.contextmanager
    def disturb(node):
        capture, seeded, greeted = recorded(node), random.Random(0), []
        assert b"identity" not in capture and 7 in node.peers
        accept = node.dialler.accept
        node.dialler.accept = lambda new, x: (greeted.append(bytes(x)), accept(new, x))
        address = "127.0.0.1", node.reactor.port
        strays = [send_raw(address, capture) for _ in range(20)]
        for _ in range(500):
            send_raw(address, odd_bytes(capture, seeded)).close()
        yield
        assert strays and not any(b"[7," in frame.replace(b" ", b"") for frame in greeted)

    undisturbed(disturb, LOFTNN_TOKEN=TOKEN)


def test_damaged_messages_of_every_kind_from_a_process_with_the_token_end_only_its_connection():
    seat = {"ticket": "t", "machine": "m", "description": "d", "is_bare": False}
    guest = {"guest": seat, "version": VERSION, "libraries": {}, "status": 1, "has_begun": True}
    guest |= {"start": {"rank": 9, "has_helpers": False}, "recovers": True}
    card = {"kind": "request", "name": "n", "ranks": [0, 7], "card": {}, "of": 2}
    notes = [
        ["", {"kind": "call", "rank": 9}],
        ["", {"kind": "addresses", "entries": [[[9, "a"], [["127.0.0.1", "PORT"]]]]}],
        ["rendezvous", card],
        ["rendezvous", {"kind": "answer", "name": "n", "missing": [1]}],
        ["recovery 1", {"kind": "proposal", "of": [1, [7, "a"]], "card": {}}],
        ["recovery 1", {"kind": "facts", "facts": {"Facts": [0, {"frozenset": [[]]}]}}],
        ["GROUP", {"kind": "link", "epoch": 5, "key": "k", "value": "00"}],
        ["GROUP", {"kind": "failure", "call": None, "error": "LoftError", "text": "x"}],
    ]

    @contextlib.contextmanager
    def disturb(node):
        keys, seeded, probe = Keys.of(TOKEN), random.Random(node.identity[0]), node.reactor.probe
        ports = {node.reactor.port, node.peers[1 - node.identity[0]].address[1]}
        allowed = {("127.0.0.1", port) for port in ports}  # no damaged address is dialled
        node.reactor.probe = lambda to, *a, **k: to in allowed and probe(to, *a, **k)
        node.dialler.on_guest = Lobby(Hosting(world_size=2), node).on_guest
        group = next(name for name in node._channels if " " not in name and name != "rendezvous")
        text = json.dumps(notes).replace("GROUP", group).replace('"PORT"', str(node.reactor.port))
        for rank in range(100, 220):
            with dealer(node, keys.server[0], keys.client) as end, contextlib.suppress(zmq.Again):
                first = greeting(node, rank)
                if rank % 2:
                    forwarded = first | {"via": node.identity[0], "to": 9}
                    kinds = [first, first | {"lane": "a"}, forwarded, guest]
                    end.send(odd_json(seeded.choice(kinds), seeded))
                    end.send(odd_json(guest, seeded))
                    continue
                end.send_json(first)
                for number in range(8):
                    header = struct.pack("<QQB", seeded.choice([0, 2**63]), number, 3)
                    note = json.dumps(odd_value(seeded.choice(json.loads(text)), seeded))
                    end.send(header + note.encode())
                end.send(odd_bytes(struct.pack("<QQB", 0, 0, 0) + b'{"a": 1}', seeded))
        yield
        assert len(node.peers) > 30  # of 60 sound greetings. Each is sent once, and some get lost.

    undisturbed(disturb, LOFTNN_TOKEN=TOKEN)


def test_a_damaged_frame_of_a_link_is_an_error_and_never_a_message(monkeypatch):
    monkeypatch.setenv("LOFTNN_TOKEN", TOKEN)
    seeded, arrived, refused = random.Random(0), [], 0
    with contextlib.closing(node := new_node(0)):
        for _ in range(200):
            callbacks = lambda _, message: arrived.append(message), time.time, print
            link = links.Link(
                node,
                "a",
                loftnn.net.identity.PeerId(1, "a"),
                "",
                5,
                torch.device("cpu"),
                *callbacks,
            )
            fields = [1, 1, 0, 8, 0, 0, 8]
            fields[seeded.randrange(2, 7)] = seeded.choice([1, 9, FRAME_BYTES + 1, 2**62])
            with contextlib.closing(link):
                try:
                    link._take(memoryview(bytes(8)), memoryview(struct.pack("<7Q", *fields)))
                except ValueError:
                    refused += 1
    assert refused > 150 and not arrived and threading.active_count() < 50
