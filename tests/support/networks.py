"""Machines, routers and firewalls in network namespaces: python networks.py NAME FOLDER.

It runs in namespaces of its own, so the bridge, the rules and every process end with it.
"""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from hosting import Devices
from ranks import wait_for_file
from safetensors.torch import load_file
from unbroken import assert_unbroken, batch, new_trainer, pipeline, train

import loftnn
from loftnn import Recovery, Sites
from loftnn.net import link

FOLDER, PORT = Path(sys.argv[2]), 29500
IN_THE_CLEAR = [b'"kind"', b'"layout"', b'"identity"', b"summary 1"]


def sh(*lines):
    subprocess.run(["bash", "-ec", "\n".join(lines)], check=True)


def machine(name, number):
    """On the common network, at 10.98.0.`number`."""
    sh(
        f"ip netns add {name}",
        f"ip link add to-{name} type veth peer name wire netns {name}",
        f"ip link set to-{name} master hub up",
        f"ip -n {name} address add 10.98.0.{number}/24 dev wire",
        f"ip -n {name} link set wire up && ip -n {name} link set lo up",
    )


def rules(name, text):
    subprocess.run(["ip", "netns", "exec", name, "nft", "-f", "-"], input=text.encode(), check=True)


def incoming(text):
    return f"table ip filter {{\nchain in {{\ntype filter hook input priority 0\n{text}\n}}\n}}"


def machine_behind_a_router(name, number):
    """Each has the same private address, and its router refuses what it has not asked for."""
    machine(router := f"{name}-nat", number)
    sh(
        f"ip netns add {name}",
        f"ip -n {router} link add inner type veth peer name wire netns {name}",
        f"ip -n {router} address add 192.168.1.1/24 dev inner && ip -n {router} link set inner up",
        f"ip -n {name} address add 192.168.1.2/24 dev wire",
        f"ip -n {name} link set wire up && ip -n {name} link set lo up",
        f"ip -n {name} route add default via 192.168.1.1",
        f"ip netns exec {router} sh -c 'echo 1 > /proc/sys/net/ipv4/ip_forward'",
    )
    chain = "type nat hook postrouting priority 100\noifname wire masquerade random"
    rules(router, f"table ip nat {{\nchain out {{\n{chain}\n}}\n}}")


def capture(name):
    """All packets from and to that machine, in a buffer that grows."""
    found, tap = bytearray(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
    tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 20)
    tap.bind((f"to-{name}", 0))

    def record():
        while True:
            found.extend(tap.recv(1 << 17))

    threading.Thread(target=record, daemon=True).start()
    return found


def start_rank(name, rank, function):
    def main():
        with Path("/run/netns", name).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        place = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_PORT": PORT}
        os.environ.update({key: str(x) for key, x in place.items()}, MASTER_ADDR="10.98.0.10")
        function(rank)

    (process := multiprocessing.get_context("fork").Process(target=main)).start()
    return process


def ends(*processes, status=0):
    for process in processes:
        process.join(100)
        assert process.exitcode == status


def routers():
    machine("host", 10)
    rules("host", incoming(f"ct state established accept\ntcp dport {PORT} accept\ndrop"))
    for number, name in enumerate("ab", 11):
        machine_behind_a_router(name, number)
    packets = [capture(name) for name in ("host", "a-nat", "b-nat")]
    words = ["train", "gpt", "--steps", 8, "--batch-size", 8, "--out"]
    with contextlib.closing(Devices(FOLDER)) as devices:

        def start(name, *arguments):
            return devices.start(name, *arguments, before=["ip", "netns", "exec", name])

        command = ["loftnn", *words, "together", "--parallelism", "pipeline"]
        host = start("host", "host", "--devices", 3, "--", *command)
        assert host.invitation.endswith(f"@10.98.0.10:{PORT}")
        guests = [start(name, "join", host.invitation) for name in "ab"]
        print(*(device.ends() for device in (host, *guests)))
        start("host", *words, "alone").ends()
    ours, alone = (
        load_file(FOLDER / "host" / n / "model.safetensors") for n in ("together", "alone")
    )
    ours, alone = (
        torch.cat([found[n].flatten() for n in sorted(found)]) for found in (ours, alone)
    )
    # Adam makes a full step of a gradient that is only rounding, as the keys' biases have.
    assert (ours - alone).abs().quantile(0.99) < 1e-5 and (
        ours - alone
    ).norm() < 1e-3 * alone.norm()
    pieces = [piece.numpy().tobytes() for piece in ours.view(-1)[: len(ours) // 4 * 4].split(4)]
    for found in packets:
        assert len(found) > ours.nbytes
        assert not any(text in found for text in [*IN_THE_CLEAR, *pieces[:: len(pieces) // 50]])


def death_behind_a_router():
    machine("host", 10)
    machine_behind_a_router("a", 11)
    command = ["--", sys.executable, Path(__file__).with_name("joined.py"), FOLDER / "stop"]
    with contextlib.closing(Devices(FOLDER)) as devices:
        options = {"before": ["ip", "netns", "exec", "host"], "TIMEOUT_SECONDS": "1000"}
        host = devices.start("host", "host", "--devices", 2, *command, **options)
        options["before"][-1] = "a"
        guest = devices.start("a", "join", host.invitation, *command, **options)
        host.wait_for(r"With \[0, 1\]")
        guest.child().kill()
        host.wait_for(r"With \[0\]")
        (FOLDER / "stop").touch()
        assert "The weights are right" in host.ends()


def move(life):
    """Rank 1 lives until it loses power, and then again on another machine."""
    for number, name in enumerate(("first", "old", "new"), 10):
        machine(name, number)
    first, old = start_rank("first", 0, life), start_rank("old", 1, life)
    wait_for_file(FOLDER / "began")
    sh("ip link delete to-old")
    os.kill(old.pid, signal.SIGKILL)
    (FOLDER / "moved").touch()
    ends(start_rank("new", 1, life), first)


def device_moves():
    def life(rank):
        is_back = (FOLDER / "moved").exists()
        with new_trainer(pipeline(2), recovery=Recovery(3)) as trainer:
            while not trainer.should_stop:
                train(trainer, trainer.steps + 1)
                if rank and trainer.steps > 4:
                    trainer.request_stop() if is_back else (FOLDER / "began").touch()
            assert trainer.ranks == [0, 1] and (FOLDER / "moved").exists()
            assert_unbroken(trainer)

    move(life)


def site_moves():
    def life(rank):
        is_back = (FOLDER / "moved").exists()
        with new_trainer(sites=Sites([[0], [1]])) as trainer:
            if not is_back:
                assert trainer.merge(60)
                if rank:
                    (FOLDER / "began").touch(), time.sleep(100)
                wait_for_file(FOLDER / "moved")
            trainer.step(*batch(rank))
            assert trainer.merge(60)
            torch.save(trainer.state_dict(), FOLDER / f"{rank}.pt")

    move(life)
    torch.testing.assert_close(*(torch.load(FOLDER / f"{n}.pt") for n in (0, 1)), rtol=0, atol=0)


def drops():
    """First the connections of a link are dropped, and then all large packets."""
    machine("first", 10), machine("second", 11)
    packets, link._STUCK_SECONDS = capture("first"), 1.0

    def ports():
        found = psutil.Process().net_connections()
        return {end.port for entry in found if entry.raddr for end in (entry.laddr, entry.raddr)}

    def life(rank):
        os.environ["TIMEOUT_SECONDS"] = "8"
        with new_trainer(pipeline(2)) as trainer:
            train(trainer, 2)
            transport, before = trainer._engine.job.transport, ports()
            transport.barrier("looking"), rank or transport.link(1).reconnect()
            train(trainer, 3)
            epoch = transport.link(1 - rank)._epoch
            if rank:
                dropped = ", ".join(map(str, ports() - before))
                rules(
                    "second",
                    incoming(f"tcp sport {{{dropped}}} drop\ntcp dport {{{dropped}}} drop"),
                )
            transport.barrier("dropping")
            assert_unbroken(trainer, train(trainer, 6))
            assert transport.link(1 - rank)._epoch > epoch
            if rank:
                rules("second", incoming("meta length > 1400 drop"))
            transport.barrier("dropping more")
            with pytest.raises(loftnn.PeerLostError, match="link from rank 0 to rank 1 .* MTU"):
                trainer.step(*batch(0, 2000))

    ends(start_rank("first", 0, life), start_rank("second", 1, life))
    is_plain = "LOFTNN_TOKEN" not in os.environ
    assert [text in packets for text in IN_THE_CLEAR] == [is_plain] * len(IN_THE_CLEAR)


if __name__ == "__main__":
    sh("mount -t tmpfs none /run", "ip link add hub type bridge", "ip link set hub up")
    globals()[sys.argv[1]]()
