"""Plans in which a rank holds several stages."""

import copy
import json
import random
import warnings

import models
import pytest
import torch
import transformers
from models import build
from ranks import on_ranks
from reference import TOLERANCE, assert_covered, check_step, trainer_for

import loftnn
from loftnn import Plan, Stage
from loftnn.errors import PlanError
from loftnn.graph import deferred


def returning(home=(0,), away=(1,), microbatches=3, **options):
    """For `models.tied`. The stages that share ranks have other shares and another order."""
    first, last = [3, 1][: len(home)], [2, 5][: len(home)]
    stages = [
        Stage(0, home, first, **options),
        Stage("blocks.1", away, [1, 2][: len(away)], **options),
        Stage("norm", home[::-1], last, **options),
    ]
    return Plan(stages, microbatches)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([Stage(0, [0, 0])], "List each rank once"),
        ([Stage(0, [0, 1]), Stage(2, [1, 2])], "same ranks, or none in common"),
        ([Stage(0, [0, 1], shard=True), Stage(2, [0, 1])], "one is sharded"),
    ],
)
def test_stages_share_all_their_ranks_or_none(stages, message):
    with pytest.raises(PlanError, match=message):
        Plan(stages)


def test_a_returning_plan_has_the_gradients_of_one_process_down_to_a_last_batch_of_one_row():
    @on_ranks(4)
    def results(rank):
        found = []
        for options in ({}, {"deferred": 3}, {"budget": 0.0}):
            task = build(models.tied, 13)
            twin = copy.deepcopy(task.model)
            with trainer_for(task, returning((0, 2), (3, 1), **options)) as trainer:
                for rows in (13, 5, 1):
                    found.append(check_step(task, trainer, twin, *models.tokens(rows)))
                torch.testing.assert_close(
                    trainer.predict(task.inputs), twin(task.inputs), **TOLERANCE
                )
        return found

    for step in zip(*results, strict=True):
        assert_covered(step)


@pytest.mark.slow
@pytest.mark.parametrize("maker", [models.gpt, models.gpt2, models.unet])
def test_random_plans_with_shared_ranks_give_the_gradients_of_one_process(maker):
    @on_ranks(4)
    def results(rank):
        draw, found = random.Random(maker.__name__), []
        deferred._LEAST_ADDED_IN_PLACE = 0  # as for the matrices of a real model
        warnings.filterwarnings("ignore", ".*recomputes nothing")
        for _ in range(6):
            task = build(maker, rows=draw.randint(5, 12))
            groups = draw.choice([[[0], [1]], [[0, 1], [2], [3]], [[3, 0], [1, 2]], [[2]]])
            count = len(loftnn.layers(task.model, task.inputs))
            stages = []
            for start in [0, *sorted(draw.sample(range(1, count), 4))]:
                ranks = draw.choice(groups)
                shares = [draw.randint(1, 4) for _ in ranks]
                budget, later = draw.choice([1.0, 0.5, 0.0]), draw.choice([None, 0, 3])
                stages.append(Stage(start, ranks, shares, budget, deferred=later))
            twin = copy.deepcopy(task.model)
            with trainer_for(task, Plan(stages, 3)) as trainer:
                used = any(rank in stage.ranks for stage in stages)
                for _ in range(2):
                    result = check_step(task, trainer, twin) if used else None
                    if not used:
                        trainer.step(task.inputs, task.targets)
            found.append(result)
        return found

    for plan in zip(*results, strict=True):
        assert_covered(list(filter(None, plan)))


def test_the_tied_weight_never_travels_and_a_trace_names_each_stage(tmp_path):
    @on_ranks(2)
    def _(rank):
        task = build(models.tied)
        trainer = trainer_for(task, returning())
        with trainer.tracing() as trace:
            trainer.step(task.inputs, task.targets)
        assert trace.transfers and not any("tied" in sent.tag for sent in trace.transfers)
        trace.save(tmp_path / f"{rank}.json")

    events = json.loads((tmp_path / "0.json").read_text())["traceEvents"]
    passes = {(e["pid"], e["args"]["stage"]) for e in events if e["name"] == "forward 0"}
    assert passes == {(0, 0), (1, 1), (0, 2)}


@pytest.mark.parametrize("same_start", [True, False])
def test_a_frozen_tied_weight_is_sent_only_if_it_differs_or_is_loaded_anew(same_start):
    @on_ranks(2)
    def _(rank):
        task = build(models.tied)
        task.model.tokens.weight.requires_grad_(False)
        twin, size = copy.deepcopy(task.model), task.model.tokens.weight.nbytes
        task.model.tokens.weight[7, 3] += rank and not same_start
        trainer = trainer_for(task, Plan([Stage(0, [0]), Stage("blocks.1", [1])], 2))

        def sendings():
            with trainer.tracing() as trace:
                for _ in range(3):
                    check_step(task, trainer, twin)
            return sum("tied" in t.tag and t.size_bytes >= size for t in trace.transfers)

        assert sendings() == (not same_start)
        for write in (torch.Tensor.detach, lambda weight: weight.data):
            for model in (twin, task.model):
                write(model.tokens.weight).mul_(0.5)
            assert sendings() == 1


def test_a_checkpoint_moves_between_a_returning_plan_and_a_plain_one(tmp_path):
    @on_ranks(3)
    def _(rank):
        twin, plain = build(models.tied).model, Plan([Stage(0, [2]), Stage(2, [0, 1])], 2)
        for number, plan in enumerate([returning((0, 1), (2,)), plain, returning((1,), (0, 2))]):
            task = build(models.tied)
            with trainer_for(task, plan) as trainer:
                if number:
                    trainer.load(tmp_path / "saved")
                check_step(task, trainer, twin)
                trainer.save(tmp_path / "saved")


def test_dropout_in_a_rank_s_later_stage_does_not_repeat_the_masks_of_its_first():
    task = build(models.mlp, 64)
    task.model = torch.nn.Sequential(task.model[0], *(torch.nn.Dropout(0.5) for _ in range(2)))
    seen = []

    def loss_fn(outputs, targets):
        seen.append((outputs != 0).double().mean().item())
        return outputs.sum()

    task.loss_fn = loss_fn
    with trainer_for(task, Plan([Stage(0, [0]), Stage(2, [0])])) as trainer:
        trainer.step(task.inputs, task.targets)
    assert seen == [pytest.approx(0.25, abs=0.07)]


def test_compression_works_on_the_way_out_and_back():
    @on_ranks(2)
    def _(rank):
        task = build(models.tied)
        twin, trainer = (
            copy.deepcopy(task.model),
            trainer_for(task, returning(), compression="int8"),
        )
        check_step(task, trainer, twin, rtol=0.1, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_runs_compiled_in_every_stage(in_place):
    @on_ranks(2)
    def results(rank):
        task, runs = build(models.gpt2, 6), []
        twin = copy.deepcopy(task.model)

        def backend(module, _examples):
            return lambda *values: runs.append(module) or module(*values)

        if in_place:
            task.model.compile(backend=backend)
        else:
            task.model = torch.compile(task.model, backend=backend, fullgraph=True)
        stages = [Stage(0, [0]), Stage("transformer.h.1", [1], budget=0), Stage("lm_head", [0])]
        with trainer_for(task, Plan(stages, 2)) as trainer:
            found = [check_step(task, trainer, twin) for _ in range(2)][-1]
        assert len(set(runs)) >= 2 - rank and len(runs) >= 8
        return found

    assert_covered(results)


def translation(rows, source=9, target=5):
    ids, (decoder_ids, targets) = models.tokens(rows, source)[0], models.tokens(rows, target)
    mask = (torch.arange(source) < torch.randint(1, source + 1, (rows, 1))).long()
    return {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": decoder_ids}, targets


def t5(rows):
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=3, num_heads=2, dropout_rate=0.0
    )
    model = transformers.T5ForConditionalGeneration(config)
    return models.Task(model, *translation(rows), models.logits_loss)


@pytest.mark.slow
def test_an_encoder_decoder_that_returns_twice_is_exact_at_every_pair_of_lengths():
    @on_ranks(2)
    def _(rank):
        task = build(t5, 6)
        twin = copy.deepcopy(task.model)
        names = [layer.name for layer in loftnn.layers(twin, task.inputs)]
        lookup = names.index("decoder.embed_tokens")
        starts = [0, "encoder.block.2", lookup, "decoder.block.0", "lm_head"]
        plan = Plan([Stage(start, [n % 2]) for n, start in enumerate(starts)], 3)
        with trainer_for(task, plan) as trainer:
            for shape in ((6, 9, 5), (6, 7, 5), (5, 4, 4), (6, 3, 8), (1, 7, 3), (6, 7, 1)):
                # Its norms round to float32.
                check_step(task, trainer, twin, *translation(*shape), rtol=1e-5, atol=1e-6)
