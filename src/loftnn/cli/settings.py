"""The options of `loftnn train`, checked before any rank starts."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loftnn.errors import InputError
from loftnn.plan import Plan, PlanOptions, one_of

MODELS = {"gpt": ("tiny", "small", "medium", "large"), "vision": ("resnet18", "resnet50", "swin")}
BATCH_SIZES = {"gpt": 32, "vision": 96}


@dataclass(frozen=True)
class TrainSettings:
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

    @classmethod
    def checked(
        cls, recipe: str, model: str | None, batch_size: int | None, **rest: Any
    ) -> "TrainSettings":
        name = one_of((model or MODELS[recipe][0]).lower(), f"--model for {recipe}", MODELS[recipe])
        settings = cls(recipe, model=name, batch_size=batch_size or BATCH_SIZES[recipe], **rest)
        if settings.image_size and recipe != "vision":
            raise InputError("--image-size is for the vision recipe. Drop it.")
        if settings.learning_rate is not None and not 0 < settings.learning_rate < math.inf:
            raise InputError(f"--lr is {settings.learning_rate}. Give a number above 0.")
        if (settings.plan.num_microbatches or 1) > settings.batch_size:
            raise InputError(
                f"--microbatches can be at most the batch size, {settings.batch_size}."
            )
        return settings
