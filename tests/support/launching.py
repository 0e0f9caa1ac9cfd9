"""Starting real commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

from loftnn.host import free_port

ROOT = Path(__file__).parents[2]
CLUSTERS = ROOT / "benchmarks" / "clusters"
LOFTNN = [sys.executable, "-m", "loftnn"]
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--mount",
    "--pid",
    "--kill-child",
    "--mount-proc",
]


def torchrun(count):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    return [*launcher, f"--master-port={free_port()}", f"--nproc_per_node={count}"]


def run(*command, status=0, cwd=None, **variables):
    environment = {**os.environ, "PYTHONPATH": "", "TIMEOUT_SECONDS": "120", **variables}
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=440,
        cwd=cwd,
        env=environment,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def losses(output):
    return [float(loss) for loss in re.findall(r"^(?:step \S+ +)?loss ([\d.]+)", output, re.M)]


def play(name, count, folder, *faults, rate="1 Gbit/s", **variables):
    (folder / "cluster.toml").write_text(
        f'[[device]]\nname = "d"\nspeed = 1\ncount = {count}\n[default_link]\nrate = "{rate}"'
    )
    options = [f"--fault=0s: {fault}" for fault in faults]
    scenario = [sys.executable, ROOT / "tests" / "support" / "scenarios.py", name, folder]
    return run(*LOFTNN, "emulate", folder / "cluster.toml", *options, "--", *scenario, **variables)
