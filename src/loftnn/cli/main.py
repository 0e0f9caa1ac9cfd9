"""The commands and their options. This file imports no torch, so that help comes at once."""

import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Literal

import typer

import loftnn
from loftnn.cli.display import printable
from loftnn.cli.settings import MODELS, TrainSettings
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError, LoftError
from loftnn.launch.local import MOST_LOCAL_RANKS, run_ranks
from loftnn.plan import Parallelism, Planner, PlanOptions

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


_MODEL_HELP = " ".join(f"{recipe}: {', '.join(names)}." for recipe, names in MODELS.items())


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"loftnn {loftnn.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train a PyTorch model across unequal devices and slow links."""


@app.command()
def train(
    recipe: Annotated[Literal["gpt", "vision"], typer.Argument(help="What to train.")],
    data: Annotated[
        Path | None,
        typer.Option(
            help="gpt: a text file or folder; by default the Python language reference. "
            "vision: an image folder or idx files; by default Debian's Fashion-MNIST."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help=f"{_MODEL_HELP} The first is the default.")
    ] = None,
    parallelism: Annotated[
        Parallelism, typer.Option(help="Hybrid includes the others.")
    ] = "hybrid",
    planner: Annotated[Planner, typer.Option(help="How to search for a hybrid plan.")] = "auto",
    steps: Annotated[int, typer.Option(min=1, help="Optimizer steps.")] = 400,
    batch_size: Annotated[
        int | None,
        typer.Option(min=1, help="Samples of a step, over all ranks. gpt: 32, vision: 96."),
    ] = None,
    microbatches: Annotated[
        int | None, typer.Option(min=1, help="By default the planner's choice.")
    ] = None,
    lr: Annotated[
        float | None, typer.Option(help="Peak learning rate. By default the model's.")
    ] = None,
    image_size: Annotated[
        int | None, typer.Option(min=8, max=4096, help="By default the images' own, up to 224.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For weights and batches.")] = 0,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N. By default a GPU if there is one.")
    ] = None,
    backend: Annotated[
        Literal["gloo", "nccl"], typer.Option(help="nccl joins GPUs directly.")
    ] = "gloo",
    nproc: Annotated[
        int | None, typer.Option(min=1, max=MOST_LOCAL_RANKS, help="Start this many ranks here.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A folder for model.safetensors.")] = None,
) -> None:
    """Train a ready-made model. Under torchrun, or with its five variables set, join the job."""
    settings = TrainSettings.checked(
        recipe=recipe,
        data=data,
        model=model,
        options=PlanOptions(planner, microbatches, parallelism=parallelism),
        steps=steps,
        batch_size=batch_size,
        learning_rate=lr,
        image_size=image_size,
        seed=seed,
        device=device,
        backend=backend,
        out=out,
    )
    _launch_or_join(nproc)
    from loftnn.cli.train import run

    run(settings)


def _launch_or_join(nproc: int | None) -> None:
    """Returns in each rank. A process that starts ranks ends when they have."""
    world_size = ProcessConfiguration.from_env().world_size
    if nproc in (None, world_size):
        return
    if world_size > 1:
        raise InputError(
            f"--nproc is {nproc}, but this process is already one of {world_size} ranks. Drop it."
        )
    assert nproc is not None
    raise typer.Exit(run_ranks([sys.executable, "-m", "loftnn", *sys.argv[1:]], nproc))


def main() -> None:
    who = f"loftnn (rank {os.environ['RANK']})" if loftnn.is_available() else "loftnn"

    def tell(kind: str, message: object) -> None:
        sys.stderr.write(f"{who}: {kind}: {printable(str(message))}\n")

    warnings.showwarning = lambda message, *_, **__: tell("warning", message)
    try:
        app(prog_name="loftnn")
    except LoftError as error:
        tell("error", error)
        sys.exit(1)
