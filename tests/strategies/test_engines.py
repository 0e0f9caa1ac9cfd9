"""Real DeepSpeed and Horovod. `make test-engines` installs them, and runs this file in
namespaces of its own, since they listen on every address."""

import json
import sys
from pathlib import Path

import pytest
from launching import ROOT, run, torchrun

CONTRACT = ROOT / "tests" / "support" / "contract.py"
ZERO = json.dumps([{"config_params": {"zero_optimization": {"stage": n}}} for n in range(4)])
HOROVODRUN = [Path(sys.executable).with_name("horovodrun"), "--gloo", "-np", 2]
LAUNCHERS = {
    "torchrun": lambda: torchrun(2),
    "mpirun": lambda: ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2, sys.executable],
    "horovodrun": lambda: [
        *HOROVODRUN,
        "-H",
        "127.0.0.1:2",
        "--network-interface=lo",
        sys.executable,
    ],
}


@pytest.mark.engines
@pytest.mark.parametrize(
    ("name", "launcher"),
    [
        ("ddp", "horovodrun"),
        ("loft", "mpirun"),
        ("deepspeed", "torchrun"),
        ("horovod", "horovodrun"),
        ("horovod", "torchrun"),
    ],
)
def test_each_engine_keeps_the_contract(name, launcher):
    output = run(*LAUNCHERS[launcher](), CONTRACT, name, *[ZERO] * (name == "deepspeed")).stdout
    assert output.count(f"{name} keeps the contract on 2") == 2
