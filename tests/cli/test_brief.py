"""The settings that a helper gets."""

import json
from dataclasses import fields
from pathlib import Path

import pytest
from launching import CLUSTERS

from loftnn import Cluster, Plan, PlanOptions, Recovery, Stage
from loftnn.cli.brief import settings_from, told_settings
from loftnn.cli.settings import TrainSettings

CLUSTER = Cluster.load(CLUSTERS / "continuum.toml")
OPTIONS = PlanOptions("ecs", 2, "2 GiB", CLUSTER, False, parallelism="pipeline", compression="bf16")


@pytest.mark.parametrize("plan", [OPTIONS, Plan([Stage(0, [0]), Stage("blocks.1", [1])], 2)])
def test_a_helper_plans_as_the_host_does_and_learns_none_of_its_folders(plan):
    given = dict.fromkeys(field.name for field in fields(TrainSettings))
    given |= dict.fromkeys(["data", "out", "trace"], Path("private"))
    given |= {"recipe": "gpt", "plan": plan, "steps": 5, "recovery": Recovery(rescue="private")}
    text = json.dumps(told_settings(own := TrainSettings.checked(**given)))
    told = settings_from(json.loads(text))
    assert "private" not in text and told.recovery == Recovery()
    assert (str(told.plan), told.model, told.steps) == (str(own.plan), "tiny", 5)
