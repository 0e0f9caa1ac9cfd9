"""Merging between sites, on links that are always up."""

import os
import signal
import time

import pytest
import torch
import unbroken
from ranks import on_ranks
from unbroken import batch, new_trainer

import loftnn
from loftnn import Plan, Sites, Stage
from loftnn.errors import InputError
from loftnn.sites.merger import SiteMerger


def clock(trainer):
    return trainer._engine.hook(SiteMerger).sync.outer_optimizer.clock


def loss_of(state):
    model = unbroken.new_model()
    model.load_state_dict(state)
    inputs, targets = batch(-1, 500)
    return torch.nn.functional.cross_entropy(model(inputs), targets).item()


def test_a_site_that_is_a_pipeline_and_a_single_one_end_with_one_better_model():
    @on_ranks(4)
    def states(rank):
        plan = Plan([Stage(0, [2]), Stage(3, [1, 3], shard=True)], 2) if rank else None
        sample = None if rank == 3 else tuple(part[:4] for part in batch(0))
        sites = Sites([[0], [1, 2, 3]], sync_every=5)
        with new_trainer(plan, sample=sample, data="local", sites=sites) as trainer:
            if rank == 3:
                return trainer.follow()
            assert trainer.merge(60) and trainer.ranks == ([1, 2, 3] if rank else [0])
            for step in range(40 if rank else 25):
                trainer.step(*batch(3 * step + rank))
            state = trainer.state_dict()
            assert rank == 2 or clock(trainer) == [25 * 12, 40 * 24]
            return state

    torch.testing.assert_close(states[1:3], states[:1] * 2, rtol=0, atol=0)
    assert loss_of(states[0]) < 0.7 * loss_of(unbroken.new_model().state_dict())


@pytest.mark.faults
def test_a_site_that_restarts_from_a_checkpoint_repeats_no_update(carrier, tmp_path):
    @on_ranks(2, restarting=[1])
    def results(rank):
        with new_trainer(sites=Sites([[0], [1]], 1000)) as trainer:
            if (tmp_path / "site-1").exists() and rank:
                trainer.load(tmp_path)
                (tmp_path / "back").touch()
            else:
                assert trainer.merge(60)
                for step in range(10):
                    trainer.step(*batch(2 * step + rank))
                trainer.save(tmp_path)
                assert trainer.merge()
                merged = trainer.state_dict()
                if rank:
                    os.kill(os.getpid(), signal.SIGKILL)
                peers = trainer._engine.job.peers
                while not (
                    (tmp_path / "back").exists()
                    and peers.neighbours[1].waiting
                    and not peers.neighbours[1].ended
                ):
                    time.sleep(0.01)
            assert trainer.merge(60) and clock(trainer) == [120, 120]
            return trainer.state_dict(), None if rank else merged

    torch.testing.assert_close([results[0][0], results[1][0]], [results[0][1]] * 2, rtol=0, atol=0)
    with pytest.raises(loftnn.CheckpointError, match="Each site has its own.*site-0"):
        loftnn.read_weights(tmp_path)


def test_a_site_with_other_first_weights_takes_those_of_the_first_and_another_model_is_refused():
    @on_ranks(2)
    def _(rank):
        model = unbroken.new_model()
        model[0].weight.data += rank
        with new_trainer(model=model, sites=Sites([[0], [1]])) as trainer:
            assert trainer.merge(60)
            expected = dict(unbroken.new_model().state_dict())
            torch.testing.assert_close(trainer.state_dict(), expected, rtol=0, atol=0)

    @on_ranks(2)
    def _(rank):
        trainer = new_trainer(model=unbroken.new_model()[: 8 - rank], sites=Sites([[0], [1]]))
        with pytest.raises(InputError, match="differ in the model"):
            trainer.merge(60)


def test_bad_sites_say_what_would_work():
    for make, message in [
        (lambda: Sites([[0], [0, 1]]), "exactly one"),
        (lambda: Sites([0, 1]), "A site must be a list"),
        (lambda: Sites([[0]], 0), "sync_every must be"),
        (lambda: Sites([[0]], outer_momentum=1), "below 1"),
        (lambda: new_trainer(sites=Sites([[0], [1]])), "2 ranks, and the job has 1"),
        (lambda: new_trainer().merge(), "is for a Trainer with sites"),
    ]:
        with pytest.raises(loftnn.LoftError, match=message):
            make()
