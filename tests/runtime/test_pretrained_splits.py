"""Pretrained models whose samples are not independent."""

import functools

import pytest
import torch
import transformers
import zoo
from models import Task
from outcomes import EXACT, explanation, outcome
from ranks import on_ranks
from reference import plan_of

import loftnn

pytestmark = pytest.mark.hub


def detr():
    torch.manual_seed(0)
    model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    labels = [{"boxes": b * 0.9, "class_labels": torch.ones(len(b)).long()} for b in zoo.boxes()]
    return Task(model, {"pixel_values": zoo.pictures(64), "labels": labels}, None, zoo.own_loss)


@pytest.mark.long
def test_detr_with_labels_trains_as_one_process_does_and_a_split_is_told_of():
    @on_ranks(2)
    def _(rank):
        slow = functools.partial(torch.optim.SGD, lr=1e-3)
        assert outcome(detr, None, 1, slow, tolerance=1e-3) == EXACT
        assert "DetrForObjectDetection" in outcome(detr, plan_of([], [[2, 1]], 1), 1, slow)


def resnet():
    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    inputs = {"pixel_values": zoo.pictures(128), "labels": zoo.classes()}
    return Task(model.train(), inputs, None, zoo.own_loss)


def test_the_plan_for_a_pretrained_resnet_tells_what_batch_norm_sees():
    options = loftnn.PlanOptions(num_microbatches=2)
    for text in on_ranks(2)(lambda rank: explanation(resnet, options)):
        assert "of the 6 rows at a time" in text and "To keep the batch whole" in text
