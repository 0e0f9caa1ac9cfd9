"""The options of `loftnn train` and `finetune`, checked before any rank starts."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from loftnn.cluster import Cluster
from loftnn.configuration import Recovery, Sites
from loftnn.errors import InputError
from loftnn.plan import Plan, PlanOptions, one_of

MODELS = {"gpt": ("tiny", "small", "medium", "large"), "vision": ("resnet18", "resnet50", "swin")}
BATCH_SIZES = {"gpt": 32, "vision": 96, "finetune": 8}


@dataclass(frozen=True)
class TrainSettings:
    """The options of one run. For `finetune`, the model is a hub name or a folder."""

    recipe: str
    data: Path | None
    model: str
    plan: Plan | PlanOptions
    steps: int
    batch_size: int
    learning_rate: float | None
    image_size: int | None
    seed: int
    device: str | None
    backend: str
    compression: str | None
    out: Path | None
    trace: Path | None
    tensorboard: Path | None
    save_every: int | None
    resume: bool
    recovery: Recovery | None
    sites: Sites | None
    wait_seconds: float

    @classmethod
    def checked(
        cls, recipe: str, model: str | None, batch_size: int | None, **rest: Any
    ) -> "TrainSettings":
        """Fills in the recipe's defaults, and raises if the options contradict each other."""
        name = model or MODELS[recipe][0]
        if recipe in MODELS:
            name = one_of(name.lower(), f"--model for {recipe}", MODELS[recipe])
        settings = cls(recipe, model=name, batch_size=batch_size or BATCH_SIZES[recipe], **rest)
        if settings.image_size and recipe != "vision":
            raise InputError("--image-size is for the vision recipe. Drop it.")
        if settings.learning_rate is not None and not 0 < settings.learning_rate < math.inf:
            raise InputError(f"--lr is {settings.learning_rate}. Give a number above 0.")
        if (settings.plan.num_microbatches or 1) > settings.batch_size:
            raise InputError(
                f"--microbatches can be at most the batch size, {settings.batch_size}."
            )
        if (settings.resume or settings.save_every) and not settings.out:
            raise InputError("--resume and --save-every need --out, which holds the checkpoint.")
        return settings

    def shared(self) -> dict[str, str]:
        """The options that decide the result, which every rank must have been given alike."""
        given = {
            "the recipe": self.recipe,
            "--steps": self.steps,
            "--batch-size": self.batch_size,
            "--lr": self.learning_rate or "the default",
            "--image-size": self.image_size,
            "--seed": self.seed,
            "--save-every": self.save_every,
            "--resume": self.resume,
            "whether --out is given": self.out is not None,
            "whether --trace is given": self.trace is not None,
        }
        return {name: str(value) for name, value in given.items()}


@dataclass(frozen=True)
class FinetuneSettings:
    """The options that only `loftnn finetune` has."""

    task: str | None
    validation: Path | None
    lora_rank: int | None
    bits: int | None
    max_length: int | None
    steps: int | None
    epochs: float
    share_data: bool

    def __post_init__(self) -> None:
        if self.bits not in (None, 4, 8):
            raise InputError(f"--bits is {self.bits}. Give 8 or 4.")
        if self.bits and not self.lora_rank:
            raise InputError("--bits is for weights that stay frozen. Add --lora, or drop it.")
        if not 0 < self.epochs < math.inf:
            raise InputError(f"--epochs is {self.epochs}. Give a number above 0.")


def plan_for(file: Path | None, options: PlanOptions) -> Plan | PlanOptions:
    if file and options != PlanOptions():
        raise InputError("--plan leaves nothing to plan. Drop it, or the options for planning.")
    return Plan.load(file) if file else options


def sites_for(
    text: str | None, cluster: Cluster | None, sync_every: int | None, compression: str | None
) -> Sites | None:
    """The sites that --sites names, or else that a cluster file's contact windows imply, if any."""
    if text is None and not (cluster and cluster.contacts):
        if sync_every or compression:
            raise InputError("--sync-every and --sync-compression are for --sites. Add that.")
        return None
    if text is not None and not re.fullmatch(r" *\d{1,9}( *[,/] *\d{1,9})* *", text, re.A):
        raise InputError(f"--sites is {text!r}. Give the ranks of each site, as in 0,1/2.")
    ranks = [list(map(int, site.split(","))) for site in text.split("/")] if text else []
    return Sites(
        ranks or (cluster.sites() if cluster else []),
        sync_every or Sites.sync_every,
        compression=None if compression == "none" else compression or Sites.compression,
    )


def fields_of(kind: Any, options: Mapping[str, Any], **others: Any) -> dict[str, Any]:
    """Each field of the dataclass `kind`: from `others`, or else the option of the same name."""
    given = {**options, **others}
    return {field.name: given[field.name] for field in fields(kind)}
