"""The settings that rank 0 tells a device which helps with its `train` or `finetune`."""

import dataclasses
from typing import Any

import numpy as np

from loftnn import plan as plans
from loftnn.cli.settings import TrainSettings
from loftnn.cluster import Cluster, Member
from loftnn.configuration import Recovery
from loftnn.net.peer import Note
from loftnn.plan import Plan, PlanOptions
from loftnn.serialization import from_json, to_json

_CLASSES = (Cluster, Member, np.ndarray)
_TOLD = ("recipe", "model", "steps", "batch_size", "learning_rate", "seed", "compression")


def told_settings(settings: TrainSettings) -> Note:
    """What a helper needs of the settings. No folder to write to is among that."""
    plan = settings.plan
    return {
        **{name: getattr(settings, name) for name in _TOLD},
        "recovers": settings.recovery is not None,
        "plan": plans.to_json(plan) if isinstance(plan, Plan) else None,
        "options": None if isinstance(plan, Plan) else to_json(vars(plan), classes=_CLASSES),
    }


def settings_from(told: Note) -> TrainSettings:
    own: dict[str, Any] = dict.fromkeys(field.name for field in dataclasses.fields(TrainSettings))
    own |= {name: told[name] for name in _TOLD}
    own["plan"] = (
        plans.from_json(told["plan"], "The host's plan")
        if told["plan"]
        else PlanOptions(**from_json(told["options"], classes=_CLASSES))
    )
    own |= {"backend": "gloo", "recovery": Recovery() if told["recovers"] else None}
    return TrainSettings.checked(**own)
