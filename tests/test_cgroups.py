"""Memory limits of containers and of Slurm, on sample files."""

import psutil
import pytest
import torch

from loftnn import cgroups, process_memory
from loftnn.worker_utils import free_memory, total_memory

MIB, V1, V2 = 1 << 20, "sys/fs/cgroup/memory", "sys/fs/cgroup"
JOB = f"{V2}/system.slice/slurmstepd.scope/job_7"
SAMPLES = {
    "Docker": {
        "proc/self/cgroup": "0::/",
        f"{V2}/memory.max": 900 * MIB,
        f"{V2}/memory.high": "max",
        f"{V2}/memory.current": 500 * MIB,
        f"{V2}/memory.stat": f"anon 5\ninactive_file {200 * MIB}",
    },
    "Docker, version 1": {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/a1\n4:memory:/docker/a1\n0::/",
        f"{V1}/memory.limit_in_bytes": 900 * MIB,
        f"{V1}/memory.usage_in_bytes": 400 * MIB,
        f"{V1}/memory.stat": f"inactive_file 1\ntotal_inactive_file {100 * MIB}",
    },
    "Slurm": {
        "proc/self/cgroup": "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0",
        f"{JOB}/step_0/user/task_0/memory.max": "max",
        f"{JOB}/step_0/memory.max": 2000 * MIB,
        f"{JOB}/memory.high": 900 * MIB,
        f"{JOB}/memory.current": 300 * MIB,
    },
}


def install(files, root, monkeypatch):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    monkeypatch.setattr(cgroups, "ROOT", root)


@pytest.mark.parametrize("name", SAMPLES)
def test_the_tightest_group_bounds_the_memory(name, tmp_path, monkeypatch):
    install(SAMPLES[name], tmp_path, monkeypatch)
    assert (free_memory("cpu"), total_memory("cpu")) == (600 * MIB, 900 * MIB)
    cpu = torch.device("cpu")
    room = process_memory.limit_bytes(cpu, 0) - process_memory.held_bytes(cpu)
    assert room == pytest.approx(600 * MIB, rel=0.05)


@pytest.mark.parametrize(
    "files", [{}, {"proc/self/cgroup": "4:memory:/", f"{V1}/memory.limit_in_bytes": 2**63 - 4096}]
)
def test_without_a_limit_the_machine_s_memory_counts(files, tmp_path, monkeypatch):
    install(files, tmp_path, monkeypatch)
    assert total_memory("cpu") == psutil.virtual_memory().total
    assert process_memory.limit_bytes(torch.device("cpu"), 1 << 40) is None
