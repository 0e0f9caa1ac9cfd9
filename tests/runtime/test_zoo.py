"""Other people's architectures under a pipeline, under unequal replicas, and under the planner."""

import functools
import re
import warnings
from pathlib import Path

import pytest
import torch
import zoo
from outcomes import EXACT, outcome
from ranks import on_ranks
from reference import plan_of, trainer_for
from tiers import long

import loftnn

pytestmark = pytest.mark.slow

# What LoftNN says under the pipeline and under the replicas, where it is not exact.
NO_CUT, MIXES, COUNTS = "cannot be cut", "mixes the samples", "no mean or sum|different numbers"
TOLD = {
    "Mixtral with its balance loss": (COUNTS, COUNTS),
    "BERT with two pretraining losses": (COUNTS, COUNTS),
    "DeBERTa-v2": (r"cannot be cut.*modeling_deberta_v2.py:\d+", EXACT),
    "CLIP with its own loss": (f"CLIPModel {MIXES}",) * 2,
    "SigLIP with its own loss": (f"SiglipModel {MIXES}",) * 2,
    "DETR": (f"DetrForObjectDetection.*({MIXES}|{COUNTS})",) * 2,
    "YOLOS": (f"YolosForObjectDetection.*({MIXES}|{COUNTS})",) * 2,
    "Faster R-CNN": (f"{NO_CUT}.*a list of samples", f"FasterRCNN {MIXES}"),
    "RetinaNet": (f"{NO_CUT}.*a list of samples", f"RetinaNet {MIXES}"),
}
IN_CI = {"Mistral", "ViT", "ConvNeXt", "DeBERTa-v2", "CLIP with its own loss", "Faster R-CNN"}


def pipeline_for(task):
    """Two stages, which meet at the repeated block that is nearest to the middle."""
    layers = loftnn.layers(task.model, task.inputs)
    firsts = {}
    for layer in layers:
        if block := re.match(r".*?\.\d+(?=\.)", layer.name):
            firsts.setdefault(block[0], layer.number)
    cuts = [number for number in firsts.values() if number] or [len(layers) // 2]
    return plan_of([min(cuts, key=lambda n: abs(2 * n - len(layers)))], [[1], [1]], 2)


@pytest.mark.parametrize("name", [name if name in IN_CI else long(name) for name in zoo.ZOO])
def test_a_model_of_the_zoo_is_exact_or_told_of(name):
    @on_ranks(2)
    def results(rank):
        steady, task = functools.partial(zoo.build, name, steady=True), zoo.build(name)
        slow = functools.partial(torch.optim.SGD, lr=0.1)
        plans = [pipeline_for(task), plan_of([], [[2, 1]], 2)]
        found = [outcome(steady, plan, 1, slow, tolerance=1e-4) for plan in plans]
        warnings.simplefilter("error", loftnn.InexactWarning)
        if name not in TOLD:  # its dropout and BatchNorm raise no alarm either
            with trainer_for(task, plans[0], slow) as trainer:
                assert trainer.step(task.inputs, task.targets) > 0
        elif name == "Faster R-CNN":  # it draws its proposals at random
            with trainer_for(task, None, slow) as trainer:
                assert trainer.step(task.inputs, task.targets) > 0
        else:
            assert outcome(steady, None, 1, slow, tolerance=1e-4) == EXACT
        return found

    for said, expected in zip(results[0], TOLD.get(name, [f"^{EXACT}$"] * 2), strict=True):
        assert re.search(expected, said, re.DOTALL), said
    assert [said == EXACT for said in results[0]] == [said == EXACT for said in results[1]]


def test_the_manual_lists_each_model_of_the_zoo_where_it_belongs():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    rows = [line.split("|")[1:3] for line in page.splitlines() if line.startswith("| ")]
    listed = {name.strip(): result.strip() for names, result in rows for name in names.split(",")}
    assert len(zoo.ZOO) >= 40
    for name in zoo.ZOO:
        assert (listed[name] == "Exact") == (name not in TOLD), name
