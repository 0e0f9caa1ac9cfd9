"""Random faults against one run, which must end with the weights of plain PyTorch.

venv/bin/python benchmarks/soak.py [--faults 100] [--seed 0]

Five emulated devices fork a process for each life of the four ranks, which spares a restart its
imports. Rank 3 is lost only when the whole job restarts, at the end of each hundred faults. So its
threads, sockets and memory show any growth in between.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
import torch._dynamo
from torch import nn

import loftnn
from loftnn.comm import activity
from loftnn.errors import CheckpointError, NoCheckpointError, RankFailedError
from loftnn.files import write_text

# The links are slow enough for exact coding.
# With a delay, most faults find messages on their way, and the processors mostly rest.
CLUSTER = """
device = [{ name = "d", speed = 0.4, count = 5 }]
default_link = { rate = "40 Mbit/s", delay = "5 ms" }
"""
PLAN = loftnn.Plan([loftnn.Stage(2 * n, [rank]) for n, rank in enumerate([0, 1, 2, 3, 0])], 2)
RANKS, SPARE_DEVICE, STRETCH = 4, 4, 100
KINDS = (
    "kill",
    "two kills",
    "kill the newcomer",
    "outage",
    "one-way outage",
    "slow link",
    "partition",
    "kill in an outage",
    "new address",
    "hung rank",
    "full disk",
)
TIMEOUT_SECONDS, LONGEST_FAULT_SECONDS = 8, 120


def parts():
    torch.manual_seed(0)
    layers = [layer for _ in range(5) for layer in (nn.Linear(48, 48), nn.Tanh())]
    return (
        nn.Sequential(*layers).double(),
        nn.functional.mse_loss,
        lambda named: torch.optim.SGD(named, 0.05, momentum=0.9),
        lambda built: torch.optim.lr_scheduler.CosineAnnealingLR(built, 70),
    )


def batch(step):
    inputs = torch.randn(16, 48, generator=torch.Generator().manual_seed(step)).double()
    return inputs, inputs.roll(1, 1).tanh() / 2


def reference(steps):
    model, loss_fn, optimizer, scheduler = parts()
    schedule = scheduler(built := optimizer(model.parameters()))
    for inputs, targets in map(batch, range(steps)):
        built.zero_grad()
        loss_fn(model(inputs), targets).backward()
        built.step()
        schedule.step()
    return dict(model.state_dict())


def save(trainer, folder, disk):
    """Each rank has a disk of its own."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if (folder / "full").exists():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        trainer.save(disk)
        write_text(folder / "saved", str(trainer.steps))
    except (CheckpointError, RankFailedError):
        (folder / "refused").touch()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def life(folder, rank):
    addresses = ",".join(os.environ["LOFTNN_ADDRESSES"].split(",")[:RANKS])
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), LOFTNN_ADDRESSES=addresses)
    activity._PATIENCE = 1.5  # timeouts, until a rank counts as hung
    *given, scheduler = parts()
    write_text(folder / f"{rank}.pid", str(os.getpid()))
    (folder / f"disk-{rank}").mkdir(exist_ok=True)
    os.chdir(folder / f"disk-{rank}")
    saved = int((folder / "saved").read_text())
    recovery = loftnn.Recovery(snapshot_every=7, rescue="run")
    with loftnn.Trainer(
        *given, sample=batch(0), plan=PLAN, scheduler=scheduler, recovery=recovery
    ) as trainer:
        with contextlib.suppress(NoCheckpointError):
            trainer.load("run")
        if trainer.steps < saved:
            write_text(folder / "wrong", f"It went on from step {trainer.steps}, not {saved}.")
        while not trainer.should_stop:
            trainer.step(*batch(trainer.steps))
            if not trainer.steps % 20:
                save(trainer, folder, "run")
            while (folder / f"{rank}.hangs").exists():
                time.sleep(0.05)
            if rank == 3:
                write_text(folder / "progress", json.dumps([trainer.steps, len(trainer.ranks)]))
                if (folder / "stop").exists():
                    trainer.request_stop()
        state = trainer.state_dict()
    if rank == 3:
        torch.testing.assert_close(state, reference(trainer.steps), rtol=1e-9, atol=1e-9)
        print(f"The weights are right after {trainer.steps} steps.")


def placement(folder):
    """The device of each rank. It is empty while the whole job is down."""
    return json.loads((folder / "placement").read_text())


def quiet_life(folder, rank):
    try:
        life(folder, rank)
    except loftnn.PeerLostError as error:
        sys.exit(str(error))


class Saboteur:
    def __init__(self, folder, seed):
        self.folder, self.random = folder, random.Random(seed)

    def progress(self):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.folder / "progress").read_text())
        return [0, 0]

    def wait(self, ranks):
        """Until that many ranks have taken a few steps."""
        deadline, first = time.monotonic() + LONGEST_FAULT_SECONDS, self.progress()[0]
        while (now := self.progress())[1] != ranks or now[0] < first + 4:
            first = first if now[1] == ranks else now[0]
            assert time.monotonic() < deadline, "the job hangs"
            time.sleep(0.02)
        assert not (wrong := self.folder / "wrong").exists(), wrong.read_text()

    def place(self, devices):
        write_text(self.folder / "placement", json.dumps(devices))

    @contextlib.contextmanager
    def flag(self, name):
        (self.folder / name).touch()
        yield
        (self.folder / name).unlink()

    def restart_all(self):
        """After saves without rank 0, whose own checkpoint is so an old one."""
        devices, saved = placement(self.folder), self.folder / "saved"
        self.place([None, *devices[1:]])
        self.kill(0)
        self.wait(3)
        before, deadline = saved.read_text(), time.monotonic() + LONGEST_FAULT_SECONDS
        while saved.read_text() == before:
            assert time.monotonic() < deadline, "the job saves nothing"
            time.sleep(0.02)
        self.place([])
        for rank in range(1, RANKS):
            self.kill(rank)
        time.sleep(0.5)
        write_text(self.folder / "progress", "[0, 0]")
        self.place(devices)
        self.wait(4)

    def process(self, rank):
        return psutil.Process(int((self.folder / f"{rank}.pid").read_text()))

    def kill(self, rank):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process(rank).kill()

    def inflict(self, kind):
        first, second = self.random.sample(range(3), 2)
        other = self.random.choice([second, 3])
        pipe, pause = Path(os.environ["LOFTNN_FAULTS"]), self.random.random()
        devices = placement(self.folder)
        near, far = devices[first], devices[other]
        if kind == "kill in an outage":
            pipe.write_text(f"cut {near} {far}\n")
            time.sleep(3 * pause)
            self.kill(second)
            time.sleep(pause)
            pipe.write_text(f"mend {near} {far}\n")
        elif kind == "new address":
            rank = devices.index(SPARE_DEVICE) if SPARE_DEVICE in devices else first or second
            devices[rank] = rank if devices[rank] == SPARE_DEVICE else SPARE_DEVICE
            self.place(devices)
            self.kill(rank)
        elif kind == "hung rank":
            with self.flag(f"{first}.hangs"):
                self.wait(3)
        elif kind == "full disk":
            (refused := self.folder / "refused").unlink(missing_ok=True)
            with self.flag("full"):
                while not refused.exists():
                    self.wait(4)
        elif "kill" in kind:
            self.kill(first)
            if kind != "kill":
                time.sleep(pause * (1 if kind == "two kills" else 4))
                self.kill(second if kind == "two kills" else first)
        elif kind == "partition":
            pipe.write_text(f"cut {near} d\n")
            self.wait(3)
            pipe.write_text(f"mend {near} d\n")
        else:
            forms = {"outage": "cut {} {}", "one-way outage": "cut {} to {}"}
            pipe.write_text(forms.get(kind, "slow {} {} 1Mbit/s").format(near, far) + "\n")
            time.sleep(0.2 + 3.5 * pause)
            pipe.write_text(f"mend {near} {far}\n")
        self.wait(4)

    def holdings(self):
        process = self.process(3)
        return process.num_threads(), process.num_fds(), process.memory_info().rss >> 20

    def run(self, count):
        self.wait(4)
        for first in range(0, count, STRETCH):
            self.stretch(first, min(STRETCH, count - first))
        print(f"{count} faults have passed.")
        (self.folder / "stop").touch()

    def stretch(self, first, count):
        seen = []
        while len(seen) < count - 1:
            for kind in self.random.sample(KINDS, len(KINDS))[: count - 1 - len(seen)]:
                number = first + len(seen) + 1
                print(f"Fault {number} at step {self.progress()[0]}: {kind}", flush=True)
                self.inflict(kind)
                seen.append(self.holdings())
        print(f"Fault {first + count}: the whole job restarts", flush=True)
        self.restart_all()
        part = max(2, count // 4)
        early, late = (
            [min(column) for column in zip(*some, strict=True)]
            for some in (seen[:part], seen[-part:])
        )
        print(f"Threads, open files and MiB: {early} at first, {late} at last.")
        assert all(b <= a + slack for a, b, slack in zip(early, late, (12, 16, 40), strict=True))


def device(folder, faults, seed):
    def sabotage():
        try:
            Saboteur(folder, seed).run(faults)
        except BaseException:
            os.kill(os.getppid(), signal.SIGINT)  # the emulator, which ends all devices
            raise

    torch.export.export(nn.Linear(2, 2), (torch.ones(2, 2),))  # for its imports
    # Beside other work, the devices may finish those further apart than the timeout.
    (folder / f"{os.environ['RANK']}.ready").touch()
    deadline = time.monotonic() + LONGEST_FAULT_SECONDS
    while len(list(folder.glob("*.ready"))) <= RANKS and time.monotonic() < deadline:
        time.sleep(0.05)
    if (own := int(os.environ["RANK"])) == 3:
        threading.Thread(target=sabotage, daemon=True).start()
    while not (folder / "stop").exists():
        if own not in (devices := placement(folder)):
            time.sleep(0.02)
            continue
        arguments = folder, devices.index(own)
        process = multiprocessing.get_context("fork").Process(target=quiet_life, args=arguments)
        process.start()
        process.join()
        if process.exitcode and ((own == 3 and placement(folder)) or (folder / "stop").exists()):
            os.kill(os.getppid(), signal.SIGINT)
            return process.exitcode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.folder:
        sys.exit(device(arguments.folder, arguments.faults, arguments.seed))
    with tempfile.TemporaryDirectory() as name:
        (cluster := Path(name) / "cluster.toml").write_text(CLUSTER)
        (Path(name) / "saved").write_text("0")
        (Path(name) / "placement").write_text(json.dumps(list(range(RANKS))))
        emulate = [sys.executable, "-m", "loftnn", "emulate", cluster, "--"]
        command = [*emulate, sys.executable, *sys.argv, "--folder", name]
        sys.exit(
            subprocess.call(command, env={**os.environ, "TIMEOUT_SECONDS": str(TIMEOUT_SECONDS)})
        )
