import copy
import random

import models
import pytest
import reference
import torch
import transformers
from ranks import on_ranks
from reference import assert_covered, assert_same_gradients, backward, prepare, wrapper_for
from tiers import long, quick_only

import loftnn

REPLICATED = {
    "first": [[3, 1], [1], [1]],
    "middle": [[1], [1, 3], [1]],
    "last": [[1], [1], [1, 1]],
}


@pytest.mark.parametrize("maker", quick_only([models.gpt], models.REAL_MODELS))
def test_every_gradient_matches_with_a_first_a_middle_and_a_last_stage_replicated(maker):
    @on_ranks(4)
    def results(rank):
        task = models.build(maker, rows=16)
        original = copy.deepcopy(task.model)
        count, net, found = len(loftnn.layers(task.model, task.inputs)), None, []
        for name, shares in REPLICATED.items():
            starts = sorted(random.Random(name).sample(range(1, count), 2))
            twin = copy.deepcopy(original)
            if maker is models.resnet18:
                reference.normalise_in_pieces(twin, task.inputs, starts, shares, 2)
            if net is None:
                net = wrapper_for(task, starts, shares, 2)
            else:
                prepare(net, starts, shares)
            net.zero_grad()
            _, loss = net(task.inputs, task.targets)
            # Llama computes its norms in float32, whatever the weights are.
            tolerance = {"rtol": 1e-6, "atol": 1e-8} if maker is models.llama else {}
            assert loss.item() == pytest.approx(backward(task, twin), rel=1e-9)
            found.append(assert_same_gradients(net.named_parameters(), twin, **tolerance))
        return found

    for plan in zip(*results, strict=True):
        assert_covered(plan)


@pytest.mark.parametrize("maker", [models.gpt, models.unet, long(models.swin_v2)])
@pytest.mark.slow
def test_random_plans_give_the_gradients_of_one_process(maker):
    @on_ranks(5)
    def results(rank):
        task, draw = models.build(maker, rows=12), random.Random(maker.__name__)
        twin = copy.deepcopy(task.model)
        count, net, found = len(loftnn.layers(task.model, task.inputs)), None, []
        for _ in range(12):
            stages = draw.randint(1, 5)
            starts = sorted(draw.sample(range(1, count), stages - 1))
            bounds = [0, *sorted(draw.sample(range(1, 5), stages - 1)), 5]
            sizes = [bounds[n + 1] - bounds[n] for n in range(stages)]
            shares = [[draw.randint(1, 5) for _ in range(size)] for size in sizes]
            if net is None:
                net = wrapper_for(task, starts, shares, 3)
            else:
                prepare(net, starts, shares)
            rows = draw.randint(2, 12)
            inputs, targets = task.inputs[:rows], task.targets[:rows]
            net.zero_grad()
            twin.zero_grad()
            net(inputs, targets)
            backward(task, twin, inputs, targets)
            found.append(assert_same_gradients(net.named_parameters(), twin))
        return found

    for plan in zip(*results, strict=True):
        assert_covered(plan)


@pytest.mark.parametrize("maker", [models.gpt2, models.vit])
@pytest.mark.slow
def test_training_evaluation_and_prediction_match_one_process(maker):
    @on_ranks(3)
    def _(rank):
        task = models.build(maker)
        twin = copy.deepcopy(task.model)
        trainer = reference.trainer_for(task, reference.plan_of([11], [[1], [2, 1]], 2))
        for _ in range(2):
            reference.check_step(task, trainer, twin)
        expected = reference.forward(twin.eval(), task.inputs)
        loss = task.loss_fn(expected, task.targets).item()
        assert trainer.evaluate(task.inputs, task.targets) == pytest.approx(loss, rel=1e-9)
        outputs = trainer.predict(task.inputs)
        assert type(outputs) is type(expected)
        torch.testing.assert_close(*(getattr(o, "logits", o) for o in (outputs, expected)))
        torch.testing.assert_close(trainer.state_dict(), twin.state_dict(), **reference.TOLERANCE)
        assert task.model.training and trainer.steps == 2


@pytest.mark.slow
def test_a_loaded_hugging_face_model_can_change_its_mode_after_it_is_cut(tmp_path):
    models.build(models.llama).model.save_pretrained(tmp_path)

    @on_ranks(2)
    def _(rank):
        task = models.build(models.llama)
        task.model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
        expected = backward(task, copy.deepcopy(task.model))
        with reference.trainer_for(task, reference.plan_of([9], [[1], [1]], 2)) as trainer:
            task.model.eval()
            assert trainer.evaluate(task.inputs, task.targets) == pytest.approx(expected)
            task.model.train()
            assert trainer.step(task.inputs, task.targets) == pytest.approx(expected)
