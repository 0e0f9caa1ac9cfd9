"""A site that diverges, and one that loses a device."""

import logging
import os
import signal
import time

import pytest
import torch
import unbroken
from ranks import on_ranks, wait_for_file
from tiers import slow
from unbroken import batch, new_trainer

import loftnn
from loftnn import Plan, Recovery, Sites, Stage
from loftnn.comm import activity
from loftnn.sites.screening import Screen

pytestmark = pytest.mark.faults


def loss_of(state):
    (model := unbroken.new_model()).load_state_dict(state)
    inputs, targets = batch(-1, 500)
    return torch.nn.functional.cross_entropy(model(inputs), targets).item()


@pytest.mark.parametrize("sick", [0, 1])
def test_a_site_that_diverges_ruins_neither_the_other_nor_its_checkpoint(tmp_path, sick):
    @on_ranks(2)
    def states(rank):
        logging.getLogger("loftnn").addHandler(logging.FileHandler(tmp_path / f"{rank}.log"))
        model, is_over = unbroken.new_model(), (tmp_path / "over").exists
        with new_trainer(model=model, sites=Sites([[0], [1]], 2)) as trainer:
            for step in range(20):
                trainer.step(*batch(2 * step + rank))
                assert step % 5 or trainer.merge(60)
            trainer.save(tmp_path)
            if rank == sick:
                model[3].weight.data *= 1e4
            while not is_over():
                trainer.step(*batch(trainer.steps))
                if "leaves out an update" in (tmp_path / f"{1 - sick}.log").read_text():
                    (tmp_path / "over").touch()
            assert not trainer.merge()
            if rank == sick:
                model[3].weight.data *= torch.nan
                with pytest.raises(loftnn.CheckpointError, match="not finite"):
                    trainer.save(tmp_path)
            return trainer.state_dict()

    assert states[1 - sick]["3.weight"].abs().max() < 10
    assert loss_of(loftnn.read_weights(tmp_path / f"site-{sick}")) < 1.6
    assert "times the usual size" in (tmp_path / f"{1 - sick}.log").read_text()


@pytest.mark.parametrize(
    ("victim", "returns"), [(0, False), slow(1, False), (2, True), slow(0, True)]
)
def test_a_site_outlives_the_loss_of_a_device(tmp_path, victim, returns):
    @on_ranks(4, **{"restarting" if returns else "dying": [victim]})
    def results(rank):
        ranks, is_back = (
            [0, 1] if rank < 2 else [2, 3],
            rank == victim and (tmp_path / "died").exists(),
        )
        plan = Plan([Stage(0, ranks[:1]), Stage(3, ranks[1:])], 2)
        with new_trainer(plan, sites=Sites([[0, 1], [2, 3]], 3), recovery=Recovery(2)) as trainer:
            while not trainer.should_stop:
                if rank == victim and trainer.steps == 8 and not is_back:
                    (tmp_path / "died").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                trainer.step(*batch(2 * trainer.steps + rank // 2))
                assert trainer.steps != 4 or trainer.merge(60)
                if trainer.steps > 25 and (is_back or not (returns and victim in ranks)):
                    trainer.request_stop()
            (tmp_path / f"site {rank // 2}").touch()
            wait_for_file(tmp_path / f"site {1 - rank // 2}")
            assert trainer.merge(60) and (victim in trainer.ranks) == (returns and victim in ranks)
            return trainer.state_dict(), trainer._engine.progress.site["clock"], trainer.steps

    first, *_, last = found = list(filter(None, results))
    torch.testing.assert_close([own[:2] for own in found], [first[:2]] * len(found), rtol=0, atol=0)
    assert first[1] == [12 * first[2], 12 * last[2]]  # each sample counts once
    assert loss_of(first[0]) < 0.7 * loss_of(unbroken.new_model().state_dict())


def test_the_backend_s_sum_is_refused_in_a_site_also_beside_a_default_group():
    @on_ranks(4)
    def _(rank):
        torch.distributed.init_process_group("gloo")
        plan = Plan([Stage(0, [0, 1] if rank < 2 else [2, 3])], all_reduce="backend")
        with pytest.raises(loftnn.PlanError, match="With sites, use another"):
            new_trainer(plan, sites=Sites([[0, 1], [2, 3]]))


def test_a_site_that_stays_far_off_does_not_get_in_by_waiting():
    screen, base = Screen(), torch.ones(100)
    for _ in range(3):
        assert not screen.objection([(base + 0.01, base - 0.01, base)], 50, 50)
    for samples in range(50, 5000, 50):
        assert "times the usual size" in screen.objection(
            [(base + 1, base, None)], samples, samples
        )
    assert not screen.objection([(base + 0.02, base, None)], 5000, 5000)


@pytest.mark.slow
def test_a_site_s_ranks_wait_with_their_leader_for_a_slower_site(tmp_path):
    @on_ranks(3, TIMEOUT_SECONDS="3")
    def _(rank):
        activity._PATIENCE = 1
        with new_trainer(sites=Sites([[0, 1], [2]]), recovery=Recovery(2)) as trainer:
            assert trainer.merge(60)
            for step in range(100 if rank == 2 else 1):
                trainer.step(*batch(step)), time.sleep(0.1)
            assert trainer.merge(60) and trainer.ranks == ([2] if rank == 2 else [0, 1])
