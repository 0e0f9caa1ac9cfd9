"""Finding this process's place in a job, whichever launcher started it."""

import functools
import os
import re
import subprocess
import time
import urllib.request
from collections.abc import Callable

from loftnn.errors import InputError, PeerLostError
from loftnn.host import free_port, route_to

LAUNCH_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

_OPEN_MPI_PORT = "29500"
_SLURM_PORTS = range(20_000, 30_000)
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # from here on: batch scripts and interactive shells


def adopt_launcher(timeout_seconds: float) -> None:
    """Sets `LAUNCH_VARIABLES` under horovodrun, an mpirun or srun, unless they are set already.

    It looks for the launchers in that order, since each may run inside an allocation of the next.
    """
    if os.environ.get("RANK") or os.environ.get("WORLD_SIZE"):
        return
    launchers: list[tuple[bool, Callable[[], dict[str, str]]]] = [
        (_is_not_one("HOROVOD_SIZE"), functools.partial(_horovod_variables, timeout_seconds)),
        (_is_not_one("OMPI_COMM_WORLD_SIZE"), open_mpi_variables),
        # srun can set PMI_SIZE too, and only Hydra sets the other.
        (
            _is_not_one("PMI_SIZE") and ("MPI_LOCALRANKID" in os.environ or not _is_slurm_task()),
            _hydra_variables,
        ),
        (_is_not_one("SLURM_STEP_NUM_TASKS") and _is_slurm_task(), slurm_variables),
    ]
    os.environ.update(next((variables() for found, variables in launchers if found), {}))


def slurm_variables() -> dict[str, str]:
    """The values of `LAUNCH_VARIABLES` for a task that srun started."""
    # A batch script has SLURM_PROCID too. Only a task has a step.
    names = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID")
    *place, step = _required(names, "srun")
    number = 31 * int(os.environ.get("SLURM_JOB_ID", 0)) + int(step)
    address = os.environ.get("MASTER_ADDR") or _first_slurm_node()
    return _variables(place, address, str(_SLURM_PORTS[number % len(_SLURM_PORTS)]))


def open_mpi_variables() -> dict[str, str]:
    """The values of `LAUNCH_VARIABLES` for a process that Open MPI's mpirun started."""
    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE"))
    return _mpi_variables(tuple(names), "-x MASTER_ADDR=HOST")


def _hydra_variables() -> dict[str, str]:
    """The same under the mpirun of MPICH and of Intel MPI."""
    names = "PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE", "MPI_LOCALNRANKS"
    return _mpi_variables(names, "-genv MASTER_ADDR HOST")


def _mpi_variables(names: tuple[str, ...], option: str) -> dict[str, str]:
    *place, local_size = _required(names, "mpirun")
    address = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if local_size == place[2] else None)
    if not address:
        raise InputError(f"MPI does not tell where rank 0 runs. Name its host: mpirun {option}.")
    return _variables(place, address, _OPEN_MPI_PORT)


def _horovod_variables(timeout_seconds: float) -> dict[str, str]:
    """The values of `LAUNCH_VARIABLES`. Rank 0 leaves its address in horovodrun's store."""
    place = _required(("HOROVOD_RANK", "HOROVOD_LOCAL_RANK", "HOROVOD_SIZE"), "horovodrun")
    if os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"):
        return _variables(place, os.environ["MASTER_ADDR"], "")
    (port,) = _required(("HOROVOD_GLOO_RENDEZVOUS_PORT",), "horovodrun --gloo")
    host = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"]
    own = f"{route_to(host)} {free_port()}".encode() if place[0] == "0" else None
    request = urllib.request.Request(
        f"http://{host}:{port}/loftnn/master", own, method="PUT" if own else "GET"
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            with opener.open(request, timeout=timeout_seconds) as answer:
                return _variables(place, *(own or answer.read()).decode().split())
        except OSError as error:
            if time.monotonic() > deadline:
                raise PeerLostError(
                    f"Rank 0 did not reach horovodrun at {host}:{port} in {timeout_seconds:g} s "
                    f"({error}). See its output, or set MASTER_ADDR and MASTER_PORT."
                ) from None
            time.sleep(0.1)


def _is_not_one(name: str) -> bool:
    return os.environ.get(name, "1") not in ("", "1")


def _is_slurm_task() -> bool:
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _SLURM_SPECIAL_STEPS


def _required(names: tuple[str, ...], launcher: str) -> list[str]:
    if missing := [name for name in names if not os.environ.get(name, "").isdecimal()]:
        raise InputError(f"{missing[0]} is not set to a number. Start this script with {launcher}.")
    return [os.environ[name] for name in names]


def _variables(place: list[str], address: str, port: str) -> dict[str, str]:
    values = [*place, address, os.environ.get("MASTER_PORT") or port]
    return dict(zip(LAUNCH_VARIABLES, values, strict=True))


def _first_slurm_node() -> str:
    """The address of the step's first node, since a node's name need not resolve."""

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
