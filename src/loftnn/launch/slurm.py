"""Writing a batch script for Slurm, and submitting it."""

import itertools
import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from loftnn.errors import InputError, LoftError

STRATEGIES = ("none", "ddp", "deepspeed", "horovod", "loft", "hybrid")

_NAME = (r"[\w@+][\w.,@+-]*", "letters, digits and . , @ + - _")
_HOST = (r"[A-Za-z0-9.:_-]+", "a host name or a part of one")
_FORMS = {
    "job_name": _NAME,
    "account": _NAME,
    "partition": _NAME,
    "time": (r"(\d+-)?\d+(:\d+){0,2}", "minutes, HH:MM:SS or D-HH:MM:SS"),
    "master_addr": _HOST,
    "host_suffix": _HOST,
}
_SUBMIT_SECONDS = 120


@dataclass(frozen=True)
class JobRequest:
    """The checked options of `loftnn slurm`.

    None leaves a value to Slurm, or to LoftNN if it is about the rendezvous.
    """

    command: Sequence[str]
    job_name: str
    nodes: int
    tasks_per_node: int | None
    gpus_per_node: int | None
    cpus_per_task: int | None
    time: str
    account: str | None
    partition: str | None
    modules: Sequence[str]
    venv: Path | None
    log_dir: Path
    threads: int | None
    master_addr: str | None
    master_port: int | None
    host_suffix: str | None

    def __post_init__(self) -> None:
        for name, (pattern, form) in _FORMS.items():
            value = getattr(self, name)
            if value is not None and not re.fullmatch(pattern, value, re.A):
                raise InputError(f"--{name.replace('_', '-')} is {value!r}. Give {form}.")
        folder = str(self.log_dir.absolute())
        if not folder.isprintable() or set(folder) & set("\"'\\"):
            raise InputError(
                f"Slurm cannot log to {folder!r}. Give a --log-dir without quotes, backslashes "
                "and control characters."
            )
        if self.master_addr and self.host_suffix:
            raise InputError("--master-addr leaves nothing for --host-suffix to add to. Drop one.")
        if self.venv and not (self.venv / "bin" / "activate").is_file():
            raise InputError(f"{self.venv} has no bin/activate. Give --venv a virtual environment.")


def batch_script(request: JobRequest, strategy: str) -> str:
    """The text of an sbatch script. For any strategy but hybrid, the command gets `--strategy`."""
    command = list(request.command)
    trains = ("loftnn", "train") in itertools.pairwise(Path(word).name for word in command)
    keep_going = trains and "--recover" in command
    if strategy != "hybrid":
        if trains:
            raise InputError(f"loftnn train does not run under {strategy}. Use --strategy hybrid.")
        if any(word.partition("=")[0] == "--strategy" for word in command):
            raise InputError("loftnn slurm adds --strategy to the command. Drop it there.")
        command += ["--strategy", strategy]
    tasks = request.tasks_per_node or (1 if strategy == "none" else request.gpus_per_node or 1)
    if strategy == "none" and request.nodes * tasks > 1:
        raise InputError("The strategy none runs as one task. Drop --nodes and --tasks-per-node.")
    log = f"{str(request.log_dir.absolute()).replace('%', '%%')}/%x-%j"
    directives = {
        "job-name": f"{request.job_name}-{strategy}",
        "account": request.account,
        "partition": request.partition,
        "time": request.time,
        "nodes": request.nodes,
        "ntasks-per-node": tasks,
        "cpus-per-task": request.cpus_per_task,
        "gres": request.gpus_per_node and f"gpu:{request.gpus_per_node}",
        "output": f'"{log}.out"',
        "error": f'"{log}.err"',
    }
    lines = ["#!/bin/bash -l" if request.modules else "#!/bin/bash"]
    lines += [f"#SBATCH --{name}={value}" for name, value in directives.items() if value]
    lines += ["#SBATCH --no-kill"] if keep_going else []
    lines += ["", "set -e  # Slurm reads no directive after this line"]
    lines += [f"module load {_quoted(module)}" for module in request.modules]
    if request.venv:
        lines.append(f"source {_quoted(str(request.venv.absolute() / 'bin' / 'activate'))}")
    lines += ["", f"export OMP_NUM_THREADS={request.threads or '${SLURM_CPUS_PER_TASK:-1}'}"]
    lines.append("export PYTHONUNBUFFERED=1")
    if request.host_suffix:
        lines.append('first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)')
        lines.append(f'export MASTER_ADDR="${{first_node}}{request.host_suffix}"')
    elif request.master_addr:
        lines.append(f"export MASTER_ADDR={request.master_addr}")
    if request.master_port:
        lines.append(f"export MASTER_PORT={request.master_port}")
    words = " ".join(map(_quoted, command))
    if ":" in command:  # srun would take it for the start of a second command
        words = f"bash -c {_quoted(f'exec {words}')}"
    cpus = f" --cpus-per-task={request.cpus_per_task}" if request.cpus_per_task else ""
    lines += ["", "# Each task finds its rank and the others from Slurm's variables."]
    on_failure = "--no-kill --kill-on-bad-exit=0 --wait=0" if keep_going else "--kill-on-bad-exit=1"
    return "\n".join([*lines, f"srun {on_failure}{cpus} -- {words}", ""])


def submit(script: Path) -> str:
    """Submits a script with sbatch, and returns the job's number."""
    try:
        done = subprocess.run(
            ["sbatch", "--parsable", script.absolute()],
            capture_output=True,
            text=True,
            timeout=_SUBMIT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LoftError(
            f"Cannot run sbatch ({error}). Submit {script} on a login node of the cluster."
        ) from None
    if done.returncode:
        raise LoftError(f"Slurm refused {script}: {done.stderr.strip()} Change that option.")
    return done.stdout.strip().partition(";")[0]


def _quoted(word: str) -> str:
    """Quotes a word for bash on one line, since sbatch refuses a script with a carriage return."""
    if word.isprintable():
        return shlex.quote(word)
    data = word.encode(errors="surrogateescape")
    return (
        "$'"
        + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in data)
        + "'"
    )
