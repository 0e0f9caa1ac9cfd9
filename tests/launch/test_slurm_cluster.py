"""Jobs on a real Slurm. `make test-engines` installs it and the engines, and runs this file in
namespaces of its own: they listen on every address, and the daemons end with the run."""

import contextlib
import getpass
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from launching import LOFTNN, ROOT, losses, run

pytestmark = pytest.mark.engines
SLURM = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
NodeName=node[1-2] NodeHostname={host} NodeAddr=127.0.0.1 Port=[17001-17002] CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "Slurm did not get there"
        time.sleep(0.3)


@pytest.fixture(scope="module")
def slurm():
    """Two nodes."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        text = SLURM.format(
            folder=folder, host=socket.gethostname().partition(".")[0], user=getpass.getuser()
        )
        (folder / "slurm.conf").write_text(text)
        (folder / "cgroup.conf").write_text(
            f"CgroupAutomount=no\nCgroupMountpoint={folder}/empty\n"
        )
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        for name in ("state", "spool-node1", "spool-node2", "empty"):
            (folder / name).mkdir()
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(
            "SLURM_CONF", f"{folder}/slurm.conf"
        )

        def start(*command):
            process = subprocess.Popen(command)
            stack.callback(process.wait, 30)
            stack.callback(process.terminate)

        files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "log", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        until((folder / "munge").exists, 20)
        start("slurmctld", "-D", "-i")
        for node in ("node1", "node2"):
            start("slurmd", "-D", "-N", node)
        until(lambda: subprocess.getoutput("sinfo -h -o '%D %T'") == "2 idle", 60)
        yield


def submitted(folder, *arguments):
    """The output of each job, by its strategy."""
    logs = folder / "the logs 100%"
    options = ["--nodes=2", f"--log-dir={logs}", f"--venv={sys.prefix}", "--time=5", "--submit"]
    jobs = re.findall(
        r"loftnn-(\w+).sh as job (\d+)",
        run(*LOFTNN, "slurm", *options, *arguments, cwd=folder).stdout,
    )
    until(lambda: not run("squeue", "-h").stdout, 200)
    for name, job in jobs:
        state = run("scontrol", "show", "job", job).stdout
        assert "JobState=COMPLETED" in state, (logs / f"loftnn-{name}-{job}.err").read_text()
    return {name: (logs / f"loftnn-{name}-{job}.out").read_text() for name, job in jobs}


def test_generated_scripts_run_the_example_under_each_engine(slurm, tmp_path):
    example = ["python", ROOT / "examples" / "strategies.py"]
    outputs = submitted(tmp_path, "--strategy=ddp,deepspeed", "--strategy=horovod", "--", *example)
    assert list(outputs) == ["ddp", "deepspeed", "horovod"]
    for name, output in outputs.items():
        assert f"of 501, on 2 workers of {name}" in output
        assert losses(output) == pytest.approx(losses(outputs["ddp"]), abs=0.002)
    assert losses(outputs["ddp"])[-1] < 0.3


def test_a_hybrid_job_trains_on_two_nodes(slurm, tmp_path):
    train = ["loftnn", "train", "gpt", "--steps=10", "--batch-size=8"]
    output = submitted(tmp_path, "--strategy=hybrid", "--", *train)["hybrid"]
    assert "planning for 2 ranks" in output and losses(output)[-1] < losses(output)[0]


def test_arguments_arrive_unchanged_through_sbatch_and_srun(slurm, tmp_path):
    words = ["a b", "it's", '"$HOME"', "`id`", ":", "x\r\n#SBATCH --nodes=9", "", "é\\"]
    echo = ["python", "-c", "import json, sys; sys.stdout.write(json.dumps(sys.argv[1:]) + '\\n')"]
    output = submitted(tmp_path, "--strategy=hybrid", "--", *echo, *words)["hybrid"]
    assert list(map(json.loads, output.splitlines())) == [words] * 2


def test_hosts_with_different_numbers_of_workers_know_their_places(slurm):
    code = (
        "from loftnn.strategies import *; s = HorovodStrategy(); s.init()\n"
        "import horovod.torch as h, torch\n"
        "mean = h.allreduce(torch.ones(1)).item()\n"
        "own = s.local_rank(), s.local_world_size(), h.local_size(), mean\n"
        "found = s.gather_obj(own); found and print(found); s.clean_up()"
    )
    output = run("srun", "-N2", "-n3", sys.executable, "-c", code).stdout
    assert "[(0, 2, 2, 1.0), (1, 2, 2, 1.0), (0, 1, 1, 1.0)]" in output
