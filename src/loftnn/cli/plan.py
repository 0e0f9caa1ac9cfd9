"""`loftnn plan` and `loftnn probe`."""

import importlib
import sys
from pathlib import Path
from typing import Any, get_args

from torch import nn

from loftnn.accelerator import resolve_device
from loftnn.cli.display import Display
from loftnn.cli.settings import BATCH_SIZES, MODELS
from loftnn.cli.train import load_recipe, recipe_optimizer
from loftnn.cluster import Cluster, as_toml
from loftnn.comm.codecs import size_ratio
from loftnn.comm.job import Job
from loftnn.configuration import ProcessConfiguration
from loftnn.engine.planner import with_global_ranks
from loftnn.engine.problems import problem_for, solve
from loftnn.errors import InputError
from loftnn.files import write_text
from loftnn.graph.state import ModelState
from loftnn.measure.survey import measure_cluster
from loftnn.plan import Compression, PlanOptions
from loftnn.planning import windows
from loftnn.planning.gains import compression_table
from loftnn.tools.figures import save
from loftnn.tools.passes import draw_passes
from loftnn.tools.plan_picture import draw_plan
from loftnn.units import format_ranks


def plan(
    cluster: Cluster,
    model_name: str,
    data: Path | None,
    batch_size: int | None,
    image_size: int | None,
    options: PlanOptions,
    out: Path | None,
    picture: Path | None,
) -> None:
    """Plans a model for each site of a cluster, prints the explanations and writes the files."""
    display = Display()
    optimizer = None
    if ":" in model_name:
        if data or batch_size or image_size:
            raise InputError(
                "--data, --batch-size and --image-size are for the recipes' models. Drop them, "
                f"and have {model_name} return the batch that you want."
            )
        model, sample, loss_fn = _from_function(model_name)
    else:
        kind = next(kind for kind, names in MODELS.items() if model_name in names)
        recipe = load_recipe(kind, model_name, data, batch_size or BATCH_SIZES[kind], 0, image_size)
        model, sample, loss_fn = recipe.model, next(recipe.batches()), recipe.loss_fn
        optimizer = recipe_optimizer(recipe.learning_rate)
    state = ModelState(model)
    if len(sites := cluster.sites()) > 1:
        display.say(f"Some links are only up at times. Train by sites: loftnn.Sites({sites})")
        display.say("Below, each site counts its own ranks from 0.")
    for number, ranks in enumerate(sites):
        if len(sites) > 1:
            display.say(f"\nSite {number}, on {format_ranks(ranks)}:")
        problem = problem_for(state, sample, cluster.of_ranks(ranks), options, loss_fn, optimizer)
        found = solve(problem, state)
        display.say(str(found.explanation))
        if ranks[1:]:
            display.say(f"\n{compression_table(found, problem)}")
        if out:
            file = out.with_stem(f"{out.stem}-site-{number}") if len(sites) > 1 else out
            with_global_ranks(found, ranks).save(file)
            display.say(f"Wrote {file}")
    between = list(windows.site_links(cluster, sites))
    for link in between:
        display.say(f"\n{windows.explain(link, cluster, _update_bytes(state))}")
    if picture:
        save(draw_passes(between, cluster) if between else draw_plan(found, problem), picture)
        display.say(f"Wrote {picture}")


def _update_bytes(state: ModelState) -> dict[str | None, float]:
    """The size of an update between sites, under each compression."""
    buffers = sum(state[name].nbytes for name in state.buffers)
    weights = [weight for weight in state.weights() if weight.requires_grad]
    return {
        codec: buffers + sum(w.nbytes * size_ratio(codec, w.dtype, coded=True) for w in weights)
        for codec in (None, *get_args(Compression))
    }


def _from_function(name: str) -> tuple[nn.Module, Any, Any]:
    module_name, _, function_name = name.rpartition(":")
    sys.path.insert(0, "")
    try:
        module = importlib.import_module(module_name)
    except (ImportError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot import {module_name!r}: {error}. Name a module, without .py, that can be "
            "imported from this folder."
        ) from None
    if not callable(function := getattr(module, function_name, None)):
        raise InputError(f"{module_name} has no function {function_name!r}. Check --model.")
    result = function()
    if not (
        isinstance(result, tuple) and len(result) in (2, 3) and isinstance(result[1], (tuple, list))
    ):
        raise InputError(f"{name} must return (model, (X, Y)) or (model, (X, Y), loss_fn).")
    return result[0], result[1], (*result, None)[2]


def probe(out: Path, device: str | None) -> None:
    """Measures the job's devices and links, and writes the cluster file on rank 0."""
    process = ProcessConfiguration.from_env()
    job = Job(process, resolve_device(device, process.local_rank))
    try:
        with job.transport.call("probing") as call:
            cluster = measure_cluster(call)
            if process.rank == 0:
                write_text(out, as_toml(cluster))
            call.exchange()
    finally:
        job.leave()
    display = Display(quiet=process.rank > 0)
    display.cluster(cluster)
    display.say(f"Wrote {out}")
