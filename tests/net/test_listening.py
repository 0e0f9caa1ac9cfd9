"""The ports that a job opens."""

import copy
import socket
import struct

import models
import psutil
from models import build
from ranks import on_ranks
from reference import (
    check_step,
    plan_of,
    trainer_for,
)

import loftnn


def test_a_local_job_listens_on_loopback_and_junk_on_its_ports_changes_nothing():
    def framed(body):
        return struct.pack("<IQ", len(body), 0) + body

    junk = [b"", b"GET / HTTP/1.1\r\n\r\n", bytes(range(256)) * 64, b"\xff" * 12]
    junk += map(framed, [b"[]", b"[" * 500, b'{"rank":0,"token":"x","life":"y"}', b'{"token":1}'])

    @on_ranks(2)
    def _(rank):
        task, idle = build(models.mlp), []
        twin = copy.deepcopy(task.model)
        with trainer_for(task, plan_of([2], [[1], [1]], 2), recovery=loftnn.Recovery()) as trainer:
            check_step(task, trainer, twin)
            found = psutil.Process().net_connections()
            addresses = [entry.laddr for entry in found if entry.status == psutil.CONN_LISTEN]
            assert len(addresses) >= 3 and {address.ip for address in addresses} == {"127.0.0.1"}
            for address in addresses:
                idle.append(socket.create_connection(address))
                for message in junk:
                    with socket.create_connection(address) as stray:
                        stray.sendall(message)
            for _ in range(3):
                check_step(task, trainer, twin)
            assert trainer.ranks == [0, 1]
