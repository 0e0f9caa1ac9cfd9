"""Random faults against one run, which must end with the weights of plain PyTorch.

venv/bin/python benchmarks/soak.py [--faults 100] [--seed 0]

Four emulated devices fork a process for each life, which spares a restart its imports. The last
device is never lost, so that its threads, sockets and memory show any growth.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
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
from loftnn.files import write_text

CLUSTER = '[[device]]\nname = "d"\nspeed = 0.5\ncount = 4\n[default_link]\nrate = "200 Mbit/s"\n'
PLAN = loftnn.Plan([loftnn.Stage(2 * rank, [rank]) for rank in range(4)], 2)
KINDS = (
    "kill",
    "two kills",
    "kill the newcomer",
    "outage",
    "one-way outage",
    "slow link",
    "partition",
)
TIMEOUT_SECONDS, LONGEST_FAULT_SECONDS = 8, 120


def parts():
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(48, 48), nn.Tanh())]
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


def life(folder):
    *given, scheduler = parts()
    write_text(folder / f"{os.environ['RANK']}.pid", str(os.getpid()))
    recovery = loftnn.Recovery(snapshot_every=7)
    with loftnn.Trainer(
        *given, sample=batch(0), plan=PLAN, scheduler=scheduler, recovery=recovery
    ) as trainer:
        while not trainer.should_stop:
            trainer.step(*batch(trainer.steps))
            if os.environ["RANK"] == "3":
                write_text(folder / "progress", json.dumps([trainer.steps, len(trainer.ranks)]))
                if (folder / "stop").exists():
                    trainer.request_stop()
        state = trainer.state_dict()
    if os.environ["RANK"] == "3":
        torch.testing.assert_close(state, reference(trainer.steps), rtol=1e-9, atol=1e-9)
        print(f"The weights are right after {trainer.steps} steps.")


def quiet_life(folder):
    try:
        life(folder)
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

    def process(self, rank):
        return psutil.Process(int((self.folder / f"{rank}.pid").read_text()))

    def kill(self, rank):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process(rank).kill()

    def inflict(self, kind):
        first, second = self.random.sample(range(3), 2)
        other = self.random.choice([second, 3])
        pipe, pause = Path(os.environ["LOFTNN_FAULTS"]), self.random.random()
        if "kill" in kind:
            self.kill(first)
            if kind != "kill":
                time.sleep(pause * (1 if kind == "two kills" else 4))
                self.kill(second if kind == "two kills" else first)
        elif kind == "partition":
            pipe.write_text(f"cut {first} d\n")
            self.wait(3)
            pipe.write_text(f"mend {first} d\n")
        else:
            forms = {"outage": "cut {} {}", "one-way outage": "cut {} to {}"}
            pipe.write_text(forms.get(kind, "slow {} {} 1Mbit/s").format(first, other) + "\n")
            time.sleep(0.2 + 3.5 * pause)
            pipe.write_text(f"mend {first} {other}\n")
        self.wait(4)

    def holdings(self):
        process = self.process(3)
        return process.num_threads(), process.num_fds(), process.memory_info().rss >> 20

    def run(self, count):
        self.wait(4)
        seen = []
        while len(seen) < count:
            for kind in self.random.sample(KINDS, len(KINDS))[: count - len(seen)]:
                print(f"Fault {len(seen) + 1} at step {self.progress()[0]}: {kind}", flush=True)
                self.inflict(kind)
                seen.append(self.holdings())
        part = max(2, count // 4)
        early, late = (
            [min(column) for column in zip(*some, strict=True)]
            for some in (seen[:part], seen[-part:])
        )
        print(f"{count} faults. Threads, open files and MiB: {early} at first, {late} at last.")
        assert all(b <= a + slack for a, b, slack in zip(early, late, (12, 16, 40), strict=True))
        (self.folder / "stop").touch()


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
    while len(list(folder.glob("*.ready"))) < len(PLAN.stages) and time.monotonic() < deadline:
        time.sleep(0.05)
    for number in range(10**6):
        process = multiprocessing.get_context("fork").Process(target=quiet_life, args=(folder,))
        process.start()
        if os.environ["RANK"] == "3" and not number:
            threading.Thread(target=sabotage, daemon=True).start()
        process.join()
        if os.environ["RANK"] == "3" or (folder / "stop").exists():
            if process.exitcode:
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
        emulate = [sys.executable, "-m", "loftnn", "emulate", cluster, "--"]
        command = [*emulate, sys.executable, *sys.argv, "--folder", name]
        sys.exit(
            subprocess.call(command, env={**os.environ, "TIMEOUT_SECONDS": str(TIMEOUT_SECONDS)})
        )
