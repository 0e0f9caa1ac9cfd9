"""Checkpoints on ranks that each have a disk of their own."""

import json
import logging
import math
import os
import signal
import time

import pytest
import tiny
import torch
from ranks import on_ranks
from unbroken import assert_unbroken, new_trainer, pipeline, train

import loftnn
from loftnn import CheckpointError, Recovery
from loftnn.engine import checkpointing
from loftnn.recipes.weights import write_weights


def save_alone(folder, *steps, keeps_previous=False):
    with new_trainer() as trainer:
        trainer._keeps_previous = keeps_previous
        for count in steps:
            train(trainer, count)
            trainer.save(folder)


def loaded(root, count=2):
    """The step from which a new job goes on, and what its lowest rank has logged."""

    @on_ranks(count)
    def results(rank):
        tiny.own_machine(root, rank)
        logging.getLogger("loftnn").addHandler(logging.FileHandler(root / f"{rank}.log", "w"))
        with new_trainer(pipeline(count)) as trainer:
            try:
                trainer.load("run")
            except CheckpointError as error:
                return None, str(error)
            steps = trainer.steps
            assert_unbroken(trainer, train(trainer, steps + 2))
            return steps, (root / "0.log").read_text()

    assert len({steps for steps, _ in results}) == 1
    return results[0]


def damage(folder, manifest="checkpoint.json"):
    (folder / min(json.loads((folder / manifest).read_text())["files"])).write_text("")


@pytest.mark.faults
def test_a_restart_of_all_goes_on_from_what_the_survivors_saved(tmp_path):
    @on_ranks(3, dying=[0])
    def _(rank):
        tiny.own_machine(tmp_path, rank)
        if rank:  # its clock is far behind
            checkpointing.time = type("Clock", (), {"time": staticmethod(lambda: 5.0)})
        with new_trainer(pipeline(3), recovery=Recovery(2)) as trainer:
            train(trainer, 2), trainer.save("run")
            train(
                trainer,
                7,
                lambda step: (rank, step) == (0, 4) and os.kill(os.getpid(), signal.SIGKILL),
            )
            trainer.save("run")

    steps, log = loaded(tmp_path, 3)
    assert steps == 7 and "Loading step 7 from run on rank 1." in log
    damage(tmp_path / "rank-1" / "run")
    steps, log = loaded(tmp_path, 3)
    assert steps == 2 and "Rank 1: The checkpoint in run is damaged" in log


def test_another_run_s_checkpoint_is_never_taken_for_a_newer_one(tmp_path):
    save_alone(tmp_path / "run", 2), save_alone(tmp_path / "rank-1" / "run", 5)
    steps, log = loaded(tmp_path)
    assert steps == 2 and "Rank 1 has another run's checkpoint in run, of step 5" in log
    (tmp_path / "rank-2").mkdir()
    (tmp_path / "run").rename(tmp_path / "rank-2" / "run")
    steps, error = loaded(tmp_path, 3)
    assert steps is None and "Ranks 1 and 2 have checkpoints of different runs" in error


def test_the_checkpoint_before_the_last_stands_in_for_a_damaged_one(tmp_path, caplog):
    save_alone(tmp_path, 1, 2, 3, keeps_previous=True)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    for harm in (lambda: damage(tmp_path), lambda: (tmp_path / "checkpoint.json").write_text("{")):
        harm(), caplog.clear()
        with new_trainer() as trainer:
            trainer.load(tmp_path)
            assert trainer.steps == 2 and "is damaged" in caplog.text
            assert "step 2 from the checkpoint before the last" in caplog.text
    save_alone(tmp_path, 1)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_checkpoint_that_is_not_finite_never_replaces_one_that_is(tmp_path, value):
    @on_ranks(2)
    def _(rank):
        with new_trainer(pipeline(2)) as trainer:
            train(trainer, 2), trainer.save(tmp_path / "run")
            if rank:
                trainer.optimizer.param_groups[0]["params"][0].data[0] = value
            with pytest.raises(CheckpointError, match="not finite.*checkpoint of step 2 .* stays"):
                trainer.save(tmp_path / "run")
            trainer.save(tmp_path / "odd"), trainer.save(tmp_path / "odd")
            trainer.load(tmp_path / "run")
            assert_unbroken(trainer, train(trainer, 4))


def test_after_a_load_that_fails_halfway_no_step_is_taken_until_one_succeeds(tmp_path):
    @on_ranks(2)
    def _(rank):
        with new_trainer(pipeline(2)) as trainer:
            train(trainer, 2), trainer.save(tmp_path), train(trainer, 4)
            optimizer = trainer._engine.optimizer
            if rank:
                optimizer.restore_state = lambda *_: 1 / 0
            else:  # so it hears of the failure before it has changed anything itself
                transport = trainer._engine.job.transport
                take = transport.take_summary
                transport.take_summary = lambda *key: time.sleep(0.05) or take(*key)
            with pytest.raises(ZeroDivisionError if rank else loftnn.LoftError):
                trainer.load(tmp_path)
            assert trainer._engine.is_half_loaded
            for refused in (lambda: train(trainer, 9), lambda: trainer.save(tmp_path)):
                with pytest.raises(CheckpointError, match="A load has failed halfway"):
                    refused()
            vars(optimizer).pop("restore_state", None)
            trainer.load(tmp_path)
            assert_unbroken(trainer, train(trainer, 4))


def test_files_follow_the_umask(tmp_path):
    @on_ranks(1)
    def _(_):
        os.umask(0o027)
        save_alone(tmp_path, 1), write_weights(tmp_path, {"a": torch.ones(1)}, {})

    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o640}


def test_after_a_fallback_the_only_whole_checkpoint_stays(tmp_path):
    save_alone(tmp_path, 1, 2, keeps_previous=True), damage(tmp_path)
    with new_trainer() as trainer:
        trainer._keeps_previous = True
        trainer.load(tmp_path), train(trainer, 3), trainer.save(tmp_path), damage(tmp_path)
        trainer.optimizer.param_groups[0]["params"][0].data[0] = math.nan
        with pytest.raises(CheckpointError, match="checkpoint of step 1 .* stays"):
            trainer.save(tmp_path)
        trainer.load(tmp_path)
        assert_unbroken(trainer, train(trainer, 2))


@pytest.mark.faults
def test_a_rescue_of_an_older_snapshot_leaves_a_later_checkpoint(tmp_path):
    @on_ranks(2, dying=[0])
    def _(rank):
        options = {"sample": None} if rank else {}
        recovery = Recovery(100, rescue=tmp_path)
        trainer = new_trainer(pipeline(2), data="local", recovery=recovery, **options)
        if rank:
            with pytest.raises(
                loftnn.PeerLostError, match="later checkpoint of this run, of step 3"
            ):
                trainer.follow()
            return
        train(trainer, 3), trainer.save(tmp_path), train(trainer, 5)
        os.kill(os.getpid(), signal.SIGKILL)

    with new_trainer() as trainer:
        trainer.load(tmp_path)
        assert trainer.steps == 3
