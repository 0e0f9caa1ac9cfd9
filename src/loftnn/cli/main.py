"""The commands and their options. This file imports no torch, so that help comes at once."""

import gc
import importlib.util
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option, Typer

import loftnn
from loftnn.cli import devices
from loftnn.cli.settings import (
    MODELS,
    FinetuneSettings,
    TrainSettings,
    fields_of,
    plan_for,
    sites_for,
)
from loftnn.cli.slurm import slurm
from loftnn.cluster import Cluster
from loftnn.configuration import ProcessConfiguration, Recovery
from loftnn.errors import InputError, LoftError
from loftnn.launch import emulation
from loftnn.launch.faults import parse_timed
from loftnn.launch.local import MOST_LOCAL_RANKS, run_ranks
from loftnn.plan import Compression, Parallelism, Planner, PlanOptions, one_of
from loftnn.planning import exact
from loftnn.tools.figures import check_format
from loftnn.units import printable

app = Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


# Importing torch and capturing a model make millions, and the default of 700 costs seconds.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_FOR_FINETUNING = ("transformers", "peft", "datasets", "torchvision")
_MODEL_HELP = " ".join(f"{recipe}: {', '.join(names)}." for recipe, names in MODELS.items())


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"loftnn {loftnn.__version__}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train a PyTorch model across unequal devices and slow links."""


Data = Annotated[
    Path | None,
    Option(
        help="gpt: a text file or folder; by default the Python language reference. "
        "vision: an image folder or idx files; by default Debian's Fashion-MNIST."
    ),
]
BatchSize = Annotated[
    int | None, Option(min=1, help="Samples of a step, over all ranks. gpt: 32, vision: 96.")
]
ImageSize = Annotated[
    int | None, Option(min=8, max=4096, help="By default the images' own, up to 224.")
]
ParallelismFlag = Annotated[Parallelism, Option(help="Hybrid includes the others.")]
PlannerFlag = Annotated[Planner, Option(help="How to search for a hybrid plan.")]
Microbatches = Annotated[int | None, Option(min=1, help="By default the planner's choice.")]
MemoryLimit = Annotated[str | None, Option(help='For each rank, such as "2 GiB".')]
NoAmbp = Annotated[bool, Option("--no-ambp", help="Never recompute activations.")]
CompressionFlag = Annotated[
    Compression | None, Option(help="For activations and gradients, on links where it pays.")
]
DeviceName = Annotated[
    str | None, Option(help="cpu, cuda or cuda:N. By default a GPU if there is one.")
]
Nproc = Annotated[
    int | None, Option(min=1, max=MOST_LOCAL_RANKS, help="Start this many ranks here.")
]
ClusterFile = Annotated[Path | None, Option(help="A cluster file, in the place of measuring.")]
PlanFile = Annotated[Path | None, Option(help="A saved plan, in the place of planning.")]
LearningRate = Annotated[float | None, Option(help="Peak learning rate. By default the model's.")]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, help="For weights and batches.")]
Backend = Annotated[Literal["gloo", "nccl"], Option(help="nccl is for the backend's sums.")]
SaveEvery = Annotated[int | None, Option(min=1, help="Steps between checkpoints. By default 100.")]
Resume = Annotated[
    bool, Option("--resume", help="Go on from the checkpoint in --out, if there is one.")
]
Recover = Annotated[
    bool, Option("--recover", help="Outlive lost ranks, and let restarted ones rejoin.")
]
TraceFolder = Annotated[
    Path | None, Option(help="A folder for a trace of the last steps, and its picture.")
]
TensorboardFolder = Annotated[Path | None, Option(help="A folder for TensorBoard's log.")]


@app.command()
def finetune(
    model: Annotated[str, Argument(help="A name on the Hugging Face hub, or a folder.")],
    data: Annotated[
        Path,
        Option(
            help="Text files, a table (CSV, JSON Lines, JSON, Parquet), or a folder of images for "
            "each class. Only the first rank needs it."
        ),
    ],
    task: Annotated[
        Literal["text", "classify", "images"] | None,
        Option(help="By default it follows from the model and the data."),
    ] = None,
    lora: Annotated[
        int | None,
        Option(min=1, max=4096, metavar="RANK", help="Train adapters, and not all weights."),
    ] = None,
    bits: Annotated[int | None, Option(help="With --lora, keep frozen layers in 8 or 4.")] = None,
    out: Annotated[Path, Option(help="A folder for the result and the checkpoint.")] = Path(
        "finetuned"
    ),
    validation: Annotated[
        Path | None, Option(help="Data to validate with. By default a tenth, up to 500 examples.")
    ] = None,
    share_data: Annotated[
        bool, Option("--share-data", help="Let samples leave the first rank. --nproc implies it.")
    ] = False,
    steps: Annotated[int | None, Option(min=1, help="Optimizer steps.")] = None,
    epochs: Annotated[float | None, Option(help="Passes over the data. By default 3.")] = None,
    batch_size: Annotated[int, Option(min=1, help="Examples of a step, over all ranks.")] = 8,
    max_length: Annotated[
        int | None, Option(min=4, help="Tokens of an example. By default the model's, up to 512.")
    ] = None,
    lr: Annotated[
        float | None, Option(help="Peak learning rate. By default 5e-5, or 3e-4 with --lora.")
    ] = None,
    seed: Seed = 0,
    parallelism: ParallelismFlag = "hybrid",
    planner: PlannerFlag = "auto",
    no_ambp: NoAmbp = False,
    microbatches: Microbatches = None,
    memory_limit: MemoryLimit = None,
    compression: CompressionFlag = None,
    cluster: ClusterFile = None,
    plan: PlanFile = None,
    device: DeviceName = None,
    backend: Backend = "gloo",
    nproc: Nproc = None,
    save_every: SaveEvery = None,
    resume: Resume = False,
    recover: Recover = False,
    trace: TraceFolder = None,
    tensorboard: TensorboardFolder = None,
) -> None:
    """Fine-tune a pretrained model on your data. Under a launcher, join the job."""
    if steps and epochs is not None:
        raise InputError("--steps and --epochs both say how long to train. Drop one.")
    passes = 3 if epochs is None else epochs
    own = FinetuneSettings(
        task, validation, lora, bits, max_length, steps, passes, share_data or bool(nproc)
    )
    described = Cluster.load(cluster) if cluster else None
    options = PlanOptions(
        planner, microbatches, memory_limit, described, not no_ambp, parallelism=parallelism
    )
    given = fields_of(
        TrainSettings,
        locals(),
        recipe="finetune",
        plan=plan_for(plan, options),
        learning_rate=lr,
        image_size=None,
        recovery=Recovery(rescue=out / "checkpoint") if recover else None,
        sites=None,
        wait_seconds=0,
    )
    settings = TrainSettings.checked(**given)
    if missing := [name for name in _FOR_FINETUNING if not importlib.util.find_spec(name)]:
        raise InputError(f"finetune needs {', '.join(missing)}: pip install 'loftnn[hf]'")
    _launch_or_join(nproc, recover, recover)
    from loftnn.cli.finetune import run

    run(settings, own)


@app.command()
def train(
    recipe: Annotated[Literal["gpt", "vision"], Argument(help="What to train.")],
    data: Data = None,
    model: Annotated[str | None, Option(help=f"{_MODEL_HELP} The first is the default.")] = None,
    parallelism: ParallelismFlag = "hybrid",
    planner: PlannerFlag = "auto",
    no_ambp: NoAmbp = False,
    microbatches: Microbatches = None,
    memory_limit: MemoryLimit = None,
    compression: CompressionFlag = None,
    cluster: ClusterFile = None,
    plan: PlanFile = None,
    steps: Annotated[int, Option(min=1, help="Optimizer steps.")] = 400,
    batch_size: BatchSize = None,
    lr: LearningRate = None,
    image_size: ImageSize = None,
    seed: Seed = 0,
    device: DeviceName = None,
    backend: Backend = "gloo",
    nproc: Nproc = None,
    out: Annotated[
        Path | None, Option(help="A folder for model.safetensors and the checkpoint.")
    ] = None,
    save_every: SaveEvery = None,
    resume: Resume = False,
    recover: Recover = False,
    sites: Annotated[
        str | None,
        Option(help="Train by sites, such as 0,1/2. By default as --cluster's contacts need."),
    ] = None,
    sync_every: Annotated[
        int | None, Option(min=1, help="A site's steps between merges. By default 1 to 50.")
    ] = None,
    sync_compression: Annotated[
        Literal[Compression, "none"] | None, Option(help="Between sites. By default int8.")
    ] = None,
    wait: Annotated[
        float, Option(min=0, max=1e7, help="Seconds that a site waits for a last contact.")
    ] = 0,
    trace: TraceFolder = None,
    tensorboard: TensorboardFolder = None,
) -> None:
    """Train a ready-made model. Under a launcher, such as torchrun or srun, join the job."""
    described = Cluster.load(cluster) if cluster else None
    options = PlanOptions(
        planner, microbatches, memory_limit, described, not no_ambp, parallelism=parallelism
    )
    given = fields_of(
        TrainSettings,
        locals(),
        plan=plan_for(plan, options),
        learning_rate=lr,
        recovery=Recovery(rescue=out and out / "checkpoint") if recover else None,
        sites=sites_for(sites, described, sync_every, sync_compression),
        wait_seconds=wait,
    )
    settings = TrainSettings.checked(**given)
    if wait and not settings.sites:
        raise InputError("--wait is for --sites. Add that, or drop it.")
    _launch_or_join(nproc, bool(settings.recovery or settings.sites), recover)
    from loftnn.cli.train import run

    run(settings)


@app.command()
def probe(
    out: Annotated[Path, Option(help="The file that rank 0 writes.")] = Path("cluster.toml"),
    device: DeviceName = None,
    nproc: Nproc = None,
) -> None:
    """Measure the devices and links, and write a cluster file. Run it on every rank."""
    _launch_or_join(nproc)
    from loftnn.cli import plan

    plan.probe(out, device)


@app.command()
def plan(
    cluster: Annotated[Path, Argument(help="A cluster file.")],
    model: Annotated[
        str, Option(help=f"{_MODEL_HELP} Or module:function, which returns (model, (X, Y)).")
    ],
    data: Data = None,
    batch_size: BatchSize = None,
    image_size: ImageSize = None,
    parallelism: ParallelismFlag = "hybrid",
    planner: PlannerFlag = "auto",
    no_ambp: NoAmbp = False,
    microbatches: Microbatches = None,
    memory_limit: MemoryLimit = None,
    compression: CompressionFlag = None,
    out: Annotated[Path | None, Option(help="Save the plan, as JSON.")] = None,
    picture: Annotated[Path | None, Option(help="Draw it: a .png, .svg or .pdf.")] = None,
) -> None:
    """Plan for a cluster file on this machine, and explain the plan."""
    described = Cluster.load(cluster)
    options = PlanOptions(
        planner,
        microbatches,
        memory_limit,
        None,
        not no_ambp,
        parallelism=parallelism,
        compression=compression,
    )
    if ":" not in model:
        model = MODELS.get(model.lower(), [model.lower()])[0]
        one_of(model, "--model, unless it is module:function,", [*MODELS["gpt"], *MODELS["vision"]])
        if image_size and model in MODELS["gpt"]:
            raise InputError("--image-size is for the vision recipe. Drop it.")
    if planner == "exact" and parallelism == "hybrid":
        exact.check_size(max(map(len, described.sites())))
    if picture:
        check_format(picture)
    from loftnn.cli import plan

    plan.plan(described, model, data, batch_size, image_size, options, out, picture)


@app.command(context_settings={"ignore_unknown_options": True})  # to say more about them
def emulate(
    cluster: Annotated[Path, Argument(help="A cluster file.")],
    command: Annotated[list[str], Argument(help="What each device runs, after --.")],
    fault: Annotated[
        list[str] | None,
        Option(
            help='Such as "30s: cut A B", and "slow A B 5Mbit/s", "mend A B", "slow A 3", '
            '"kill A" or "restart A" after the time. Repeat it for more.'
        ),
    ] = None,
    time_scale: Annotated[
        float, Option(min=1e-3, max=1e6, help="Contact windows pass this many times as fast.")
    ] = 1,
) -> None:
    """Run a command once for each device, on this machine, under the cluster's speeds and links."""
    words, after = [str(cluster), *command], devices.after_dashes()
    if stray := [word for word in words[: len(words) - len(after)] if word.startswith("-")]:
        raise InputError(
            f"emulate has no option {stray[0]}. If it is the command's, put -- before the command. "
            "Else see loftnn emulate --help."
        )
    described, core = Cluster.load(cluster), 1.0
    faults = [parse_timed(text, described) for text in fault or ()]
    if time_scale != 1 and not (described.contacts and time_scale > 0):
        raise InputError("--time-scale is a number above 0, for a cluster with contact windows.")
    if any(member.gflops for member in described.members):
        from loftnn.measure.devices import core_gflops

        core = core_gflops()
    speeds = [member.speed or (member.gflops or 0.0) / core for member in described.members]
    raise Exit(emulation.emulate(described, speeds, command, faults, time_scale))


app.command()(slurm)
app.command(context_settings={"ignore_unknown_options": True})(devices.host)
app.command(context_settings={"ignore_unknown_options": True})(devices.join)
app.command(hidden=True)(devices.help_host)


def _launch_or_join(nproc: int | None, keep_going: bool = False, any_success: bool = False) -> None:
    """Starts `nproc` ranks of this command and exits with their status, or returns in a rank."""
    world_size = ProcessConfiguration.from_env().world_size
    if nproc in (None, world_size):
        return
    if world_size > 1:
        raise InputError(
            f"--nproc is {nproc}, but this process is already one of {world_size} ranks. Drop it."
        )
    assert nproc is not None
    raise Exit(
        run_ranks([sys.executable, "-m", "loftnn", *sys.argv[1:]], nproc, keep_going, any_success)
    )


def main() -> None:
    """Runs the `loftnn` command, printing LoftNN's errors and all warnings without a traceback."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    def tell(kind: str, message: object) -> None:
        who = f"loftnn (rank {os.environ['RANK']})" if os.environ.get("RANK") else "loftnn"
        sys.stderr.write(f"{who}: {kind}: {printable(str(message))}\n")

    warnings.showwarning = lambda message, *_, **__: tell("warning", message)
    try:
        app(prog_name="loftnn")
    except LoftError as error:
        tell("error", error)
        sys.exit(1)
