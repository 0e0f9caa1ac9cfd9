"""The `loftnn slurm` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from loftnn.cli.display import Display
from loftnn.cli.settings import fields_of
from loftnn.errors import InputError
from loftnn.files import write_text
from loftnn.launch.slurm import STRATEGIES, JobRequest, batch_script, submit
from loftnn.plan import one_of


def slurm(
    command: Annotated[list[str], Argument(help="What each task runs, after --.")],
    strategy: Annotated[
        list[str],
        Option(
            help=f"{', '.join(STRATEGIES)}. Several, with commas or repeated, give one job each. "
            "All but hybrid are passed on to the command as --strategy."
        ),
    ],
    nodes: Annotated[int, Option(min=1)] = 1,
    gpus_per_node: Annotated[int | None, Option(min=0)] = None,
    tasks_per_node: Annotated[
        int | None, Option(min=1, help="By default one for each GPU, or one.")
    ] = None,
    cpus_per_task: Annotated[int | None, Option(min=1)] = None,
    time: Annotated[str, Option(help="Slurm's time limit.")] = "01:00:00",
    account: str | None = None,
    partition: str | None = None,
    job_name: str = "loftnn",
    module: Annotated[list[str] | None, Option(help="To load. Repeat it for more.")] = None,
    venv: Annotated[Path | None, Option(help="A virtual environment to activate.")] = None,
    log_dir: Path = Path("logs"),
    threads: Annotated[
        int | None, Option(min=1, help="For each task. By default its CPUs.")
    ] = None,
    master_addr: Annotated[str | None, Option(help="By default the first node.")] = None,
    master_port: Annotated[
        int | None, Option(min=1, max=65535, help="By default from the job's number.")
    ] = None,
    host_suffix: Annotated[
        str | None, Option(help="Added to the first node's name, for a fast interconnect.")
    ] = None,
    out: Annotated[Path, Option(help="The folder for the scripts.")] = Path(),
    submitting: Annotated[bool, Option("--submit", help="Also run sbatch.")] = False,
) -> None:
    """Write a batch script for each strategy or for a hybrid job, and submit it if asked."""
    names = (name.strip().lower() for entry in strategy for name in entry.split(","))
    chosen = dict.fromkeys(one_of(name, "--strategy", STRATEGIES) for name in names)
    request = JobRequest(**fields_of(JobRequest, locals(), modules=module or []))
    scripts = {out / f"{job_name}-{name}.sh": batch_script(request, name) for name in chosen}
    try:
        log_dir.mkdir(parents=True, exist_ok=True)  # Slurm fails without it, and logs nothing
    except OSError as error:
        raise InputError(f"Cannot make {log_dir}: {error.strerror}. Check --log-dir.") from None
    for path, text in scripts.items():
        write_text(path, text)
    for path in scripts:
        Display().say(f"Submitted {path} as job {submit(path)}" if submitting else f"Wrote {path}")
