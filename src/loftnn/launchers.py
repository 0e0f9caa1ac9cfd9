"""The five variables of a job, from what Slurm or Open MPI tell a process."""

import os
import re
import subprocess

from loftnn.errors import InputError

_OPEN_MPI_PORT = "29500"
_SLURM_PORTS = range(20_000, 30_000)


def slurm_variables() -> dict[str, str]:
    # A batch script has SLURM_PROCID too. Only a task has a step.
    names = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID")
    *place, step = _required(names, "srun")
    number = 31 * int(os.environ.get("SLURM_JOB_ID", 0)) + int(step)
    address = os.environ.get("MASTER_ADDR") or _first_slurm_node()
    return _variables(place, address, str(_SLURM_PORTS[number % len(_SLURM_PORTS)]))


def open_mpi_variables() -> dict[str, str]:
    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE"))
    *place, local_size = _required(tuple(names), "mpirun")
    address = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if local_size == place[2] else None)
    if not address:
        raise InputError(
            "Open MPI does not tell where rank 0 runs. Name its host: mpirun -x MASTER_ADDR=HOST."
        )
    return _variables(place, address, _OPEN_MPI_PORT)


def _required(names: tuple[str, ...], launcher: str) -> list[str]:
    if missing := [name for name in names if not os.environ.get(name, "").isdecimal()]:
        raise InputError(f"{missing[0]} is not set to a number. Start this script with {launcher}.")
    return [os.environ[name] for name in names]


def _variables(place: list[str], address: str, port: str) -> dict[str, str]:
    found = dict(zip(("RANK", "LOCAL_RANK", "WORLD_SIZE"), place, strict=True))
    return {**found, "MASTER_ADDR": address, "MASTER_PORT": os.environ.get("MASTER_PORT") or port}


def _first_slurm_node() -> str:
    """Its address, since a node's name need not resolve."""

    def show(*what: str) -> str:
        return subprocess.check_output(["scontrol", "show", *what], text=True, timeout=60)

    try:
        node = show("hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]
        address = re.search(r"NodeAddr=(\S+)", show("node", node))
    except (OSError, LookupError, subprocess.SubprocessError) as error:
        raise InputError(
            f"scontrol did not name the job's first node ({error}). Set MASTER_ADDR to it."
        ) from None
    return address[1] if address else node
