"""A checkpoint goes on under any plan, and a bad one changes nothing."""

import copy
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import models
import pytest
import torch
import unbroken
from launching import ROOT
from ranks import on_ranks
from reference import plan_of, trainer_for
from torch.optim import lr_scheduler
from unbroken import assert_unbroken, batch, new_model, new_trainer, pipeline, train

import loftnn
from loftnn import CheckpointError, Plan, Stage
from loftnn.errors import InputError
from loftnn.state import checkpoint

SHARDED = Plan([Stage(0, [2]), Stage(3, [0, 1], [3, 1], shard=True)], 2)
RESHARDED = Plan([Stage(0, [1, 2, 0], shard=True)])


def test_a_run_goes_on_through_other_plans_and_rank_counts_without_shared_files(tmp_path):
    @on_ranks(3)
    def _(rank):
        (tmp_path / str(rank)).mkdir()
        os.chdir(tmp_path / str(rank))
        plans = [plan_of([5], [[2, 1], [1]], 2), SHARDED, RESHARDED, pipeline(2)]
        for number, plan in enumerate(plans):
            with new_trainer(plan) as trainer:
                if number:
                    assert trainer.load("saved") == {"epoch": (number - 1, float("inf"))}
                losses = train(trainer, 2 * number + 2)
                assert list(losses) == [2 * number, 2 * number + 1]
                trainer.save("saved", {"epoch": (number, float("inf"))})
                assert_unbroken(trainer, losses)
        assert Path("saved").exists() == (rank == 0)

    with new_trainer() as trainer:
        trainer.load(tmp_path / "0" / "saved")
        assert_unbroken(trainer, train(trainer, 10))
    weights = loftnn.read_weights(tmp_path / "0" / "saved")
    torch.testing.assert_close(weights, unbroken.reference(8)[0], **unbroken.TOLERANCE)


@pytest.mark.slow
def test_under_one_plan_dropout_batchnorm_and_tied_weights_go_on_to_the_bit(tmp_path):
    @on_ranks(2)
    def _(rank):
        def run(seed, first):
            task = models.build(models.gpt2)
            task.model.register_buffer("scratch", torch.zeros(2), persistent=False)
            for module in task.model.modules():
                if isinstance(module, torch.nn.Dropout):
                    module.p = 0.2
            torch.manual_seed(seed)
            with trainer_for(task, plan_of([6], [[1], [1]], 2), torch.optim.NAdam) as trainer:
                first(trainer, task)
                return [
                    trainer.step(task.inputs, task.targets) for _ in range(2)
                ], trainer.state_dict()

        def begin(trainer, task):
            trainer.step(task.inputs, task.targets)
            trainer.save(tmp_path)
            return trainer.state_dict()

        saved = []
        whole = run(1, lambda *arguments: saved.append(begin(*arguments)))
        torch.testing.assert_close(run(2, lambda t, _: t.load(tmp_path)), whole, rtol=0, atol=0)
        torch.testing.assert_close(loftnn.read_weights(tmp_path), saved[0], rtol=0, atol=0)


def test_buffers_and_a_channels_last_optimizer_state_come_back(tmp_path):
    def run(channels_last, first, steps):
        torch.manual_seed(0)
        layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Flatten()]
        task = models.Task(torch.nn.Sequential(*layers).double(), *models.images(4, 4))
        plan = Plan([Stage(0, [0])], channels_last=channels_last)
        with trainer_for(task, plan, lambda named: torch.optim.Adam(named, eps=1e-3)) as trainer:
            first(trainer)
            for _ in range(steps):
                trainer.step(task.inputs, task.targets)
            trainer.save(tmp_path)
            return trainer.state_dict()

    expected = run(False, id, 4)
    run(False, id, 2)
    torch.testing.assert_close(run(True, lambda trainer: trainer.load(tmp_path), 2), expected)


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda built: lr_scheduler.OneCycleLR(built, [g["lr"] for g in built.param_groups], 9),
        lambda built: lr_scheduler.MultiStepLR(built, [1, 4, 4]),
        lambda built: lr_scheduler.LambdaLR(built, lambda step: 1 / (1 + step)),
    ],
    ids=["one cycle", "milestones", "function"],
)
def test_a_schedule_goes_on_when_a_rank_has_other_groups(tmp_path, scheduler):
    @on_ranks(2)
    def _(rank):
        # The second rank has the placeholder's group alone.
        for steps, plan in ((3, Plan([Stage(0, [1])])), (6, pipeline(2))):
            with new_trainer(plan, scheduler=scheduler) as trainer:
                if steps > 3:
                    trainer.load(tmp_path)
                train(trainer, steps)
                trainer.save(tmp_path)
                assert_unbroken(trainer, scheduler=scheduler)


def cut_short(folder):
    file = next(folder.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-8])


def flip_a_bit(folder):
    data = bytearray((file := next(folder.glob("*.safetensors"))).read_bytes())
    data[-3] ^= 1
    file.write_bytes(data)


def edit(old, new):
    return lambda f: (f / "checkpoint.json").write_text(
        (f / "checkpoint.json").read_text().replace(old, new)
    )


def test_a_bad_checkpoint_is_refused_on_every_rank_before_anything_changes(tmp_path):
    cases = [
        (cut_short, "cut short or altered"),
        (flip_a_bit, "cut short or altered"),
        (lambda folder: next(folder.glob("*.safetensors")).unlink(), "No such file"),
        (edit('"steps": 1', '"steps": 2'), "was altered"),
        (edit('"}', ""), "damaged. checkpoint.json"),
        (edit('"format_version": 1', '"format_version": 2'), "version 2.*Upgrade"),
        (shutil.rmtree, "no checkpoint in"),
    ]
    other = new_model()
    other[1] = torch.nn.ReLU()
    for name, options in {
        "good": {},
        "other": {"model": other},
        "plain": {"scheduler": None},
    }.items():
        with new_trainer(**options) as trainer:
            train(trainer, 1)
            trainer.save(tmp_path / name)
    for number, (damage, message) in enumerate(cases):
        damage(shutil.copytree(tmp_path / "good", tmp_path / str(number)))
        with pytest.raises(CheckpointError, match=message):
            loftnn.read_weights(tmp_path / str(number))
    messages = {str(number): message for number, (_, message) in enumerate(cases)}
    messages |= {"other": "module '1' is ReLU there", "plain": "AdamW with no scheduler"}

    @on_ranks(2)
    def _(rank):
        with new_trainer(pipeline(2)) as trainer:
            train(trainer, 3)
            for name, message in messages.items():
                with pytest.raises(CheckpointError, match=message):
                    trainer.load(tmp_path / name)
            assert_unbroken(trainer, train(trainer, 5))


@pytest.mark.faults
def test_a_full_disk_or_a_kill_leaves_the_checkpoint_before(tmp_path):
    (tmp_path / "notes.txt").write_text("the user's own")

    @on_ranks(2, dying=[0])
    def _(rank):
        checkpoint._FILE_BYTES = 1000
        trainer = new_trainer(pipeline(2))
        train(trainer, 1)
        trainer.save(tmp_path)
        before = sorted(tmp_path.iterdir())
        assert len(before) > 4
        train(trainer, 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, resource.RLIM_INFINITY))
        with pytest.raises(CheckpointError, match="too large.*An earlier one there is whole"):
            trainer.save(tmp_path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        train(trainer, 3)
        assert rank or sorted(tmp_path.iterdir()) == before
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(loftnn.PeerLostError):
            trainer.save(tmp_path)

    with new_trainer() as trainer:
        trainer.load(tmp_path)
        assert trainer.steps == 1
        assert_unbroken(trainer)
        trainer.save(tmp_path)
    listed = json.loads((tmp_path / "checkpoint.json").read_text())["files"]
    assert {file.name for file in tmp_path.iterdir()} == {*listed, "checkpoint.json", "notes.txt"}


def test_a_follower_serves_saving_and_loading(tmp_path):
    @on_ranks(2)
    def _(rank):
        trainer = new_trainer(pipeline(2), data="local", sample=batch(0) if rank else None)
        if not rank:
            return trainer.follow()
        train(trainer, 2)
        trainer.save(tmp_path)
        train(trainer, 4)
        with pytest.raises(CheckpointError, match="no checkpoint"):
            trainer.load(tmp_path / "elsewhere")
        trainer.load(tmp_path)
        assert_unbroken(trainer, train(trainer, 5))


def test_what_cannot_be_stored_is_named(tmp_path):
    scale = torch.nn.Parameter(torch.ones(()))
    task = models.build(models.mlp)
    with trainer_for(
        copy.deepcopy(task), None, lambda n: torch.optim.SGD([*n, ("s", scale)])
    ) as trainer:
        with pytest.raises(InputError, match="parameters that are not the model's"):
            trainer.save(tmp_path)
        with pytest.raises(InputError, match="extra holds a PosixPath"):
            trainer.save(tmp_path, tmp_path)
        with pytest.raises(CheckpointError, match="path of a folder"):
            trainer.save(None)


def test_a_file_is_not_taken_for_a_missing_checkpoint(tmp_path):
    (file := tmp_path / "checkpoint.json").touch()
    with new_trainer() as trainer:
        for call in (trainer.save, trainer.load):
            with pytest.raises(loftnn.CheckpointError, match="is a file"):
                call(file)


def test_a_checkpoint_of_format_1_goes_on():
    with new_trainer() as trainer:
        trainer.load(ROOT / "tests" / "fixtures" / "checkpoint-1")
        assert trainer.steps == 2
        assert_unbroken(trainer, train(trainer, 5))
