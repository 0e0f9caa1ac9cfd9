"""`DataParallel` beside torch's DDP, and the all-reduce algorithms on slow links.

venv/bin/python benchmarks/data_parallel.py [ddp] [ring] [sites]
"""

import itertools
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import systems
import torch
import torch.distributed as dist
from torch import nn

import loftnn
from loftnn.host import usable_cores
from loftnn.launch.local import run_ranks

SUMMED_BYTES, BITS_PER_SECOND = 24_000_000, 100e6
EQUALS = '[[device]]\nname = "a"\nspeed = 1\ncount = {}\n[default_link]\nrate = "100 Mbit/s"\n'


def in_turns(steps, rounds, repeats=1):
    """Seconds for each call, by name and round. A first round warms up."""
    seconds = {name: [] for name in steps}
    for _ in range(1 + rounds):
        for name, step in steps.items():
            dist.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                step()
            dist.barrier()
            seconds[name].append((time.perf_counter() - start) / repeats)
    return {name: found[1:] for name, found in seconds.items()}


def compare(title, seconds):
    (ours, first), (theirs, second) = seconds.items()
    if dist.get_rank() == 0:
        times = ", ".join(f"{n} {1000 * statistics.median(t):.4g} ms" for n, t in seconds.items())
        ratio = statistics.median(map(operator.truediv, second, first))
        print(f"{title}: {times}; {ours} is {ratio:.2f} times as fast as {theirs}")


def toy(*widths):
    torch.manual_seed(0)
    layers = [nn.Linear(*widths[:2])]
    for pair in itertools.pairwise(widths[1:]):
        layers += [nn.ReLU(), nn.Linear(*pair)]
    batch = (torch.randn(128, widths[0]), torch.randint(widths[-1], (128,)))
    return systems.Workload(nn.Sequential(*layers), {}, batch, nn.functional.cross_entropy)


def ddp(process):
    os.sched_setaffinity(0, [usable_cores()[process.rank]])
    workloads = {
        "10-10-5": (lambda: toy(10, 10, 5), 100),
        "784-128-64-10": (lambda: toy(784, 128, 64, 10), 50),
        "784-1024-1024-10": (lambda: toy(784, 1024, 1024, 10), 10),
        "ResNet-18": (lambda: systems.workload("resnet"), 1),
    }
    for title, (make, repeats) in workloads.items():
        steps = {}
        for name in ("LoftNN", "DDP"):
            work = make()
            if name == "DDP":
                net = nn.parallel.DistributedDataParallel(work.model)
            else:
                net = loftnn.DataParallel(work.model, process)
            own = [part.chunk(process.world_size)[process.rank] for part in work.batch]
            steps[name] = systems.plain_step(net, own, work.loss_fn)
        compare(title, in_turns(steps, 31, repeats))


def summing(process, algorithm):
    """A step that is nearly all sum, and the same without its sum."""
    torch.manual_seed(0)
    model = nn.Linear(SUMMED_BYTES // 4000, 1000, bias=False)
    net = loftnn.DataParallel(model, process, all_reduce=algorithm)
    # Under a plain sum all rows of the gradient would be equal, and exact coding would send one.
    row, slopes = torch.randn(1, model.in_features), torch.randn(1, model.out_features)

    def step():
        net.zero_grad()
        net(row).backward(slopes)

    def local_step():
        with net.no_sync():
            step()

    return step, local_step


def ring(process):
    whole, local = in_turns(dict(enumerate(summing(process, "ring"))), 5).values()
    seconds = statistics.median(whole) - statistics.median(local)
    bound = 2 * (1 - 1 / process.world_size) * 8 * SUMMED_BYTES / BITS_PER_SECOND
    if process.rank == 0:
        print(f"{process.world_size} ranks: {seconds:.2f} s, {seconds / bound:.1%} of the bound")


def sites(process):
    flat = torch.zeros(SUMMED_BYTES // 4)
    steps = {"auto": summing(process, "auto")[0], "Gloo": lambda: dist.all_reduce(flat)}
    compare("Two sites", in_turns(steps, 3))


def launch(case):
    command, emulate = [sys.executable, __file__, case], [sys.executable, "-m", "loftnn", "emulate"]
    if case == "ddp":
        run_ranks(command, 2)
    elif case == "sites":
        cluster = Path(__file__).parent / "clusters" / "two-sites.toml"
        subprocess.run([*emulate, cluster, "--", *command], check=True)
    for count in (2, 3, 4) if case == "ring" else ():
        with tempfile.NamedTemporaryFile("w") as file:
            print(EQUALS.format(count), file=file, flush=True)
            subprocess.run([*emulate, file.name, "--", *command], check=True)


if __name__ == "__main__":
    cases = {"ddp": ddp, "ring": ring, "sites": sites}
    if loftnn.is_available():
        cases[sys.argv[1]](loftnn.ProcessConfiguration.from_env())
    else:
        os.environ.update(systems.ENVIRONMENT, OMP_NUM_THREADS="1")
        for chosen in sys.argv[1:] or cases:
            launch(chosen)
