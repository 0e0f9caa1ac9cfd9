"""Merging between sites: its arithmetic, and jobs on links that are always up."""

import os
import signal
import time

import pytest
import torch
import unbroken
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import on_ranks, wait_for_file
from unbroken import batch, new_trainer

import loftnn
from loftnn import Plan, Sites, Stage
from loftnn.errors import InputError
from loftnn.net.control import Control
from loftnn.sites.outer_optimizer import OuterOptimizer, fingerprint
from loftnn.sites.peers import SitePeers
from loftnn.state.store import MemoryBudget

AVERAGING = {"compression": None, "outer_lr": 1, "outer_momentum": 0}


class Site:
    def __init__(self, number, count=2, first=0.0, **options):
        budget = MemoryBudget()
        budget.resize(1e9)
        sites = Sites([[rank] for rank in range(count)], **{**AVERAGING, **options})
        self.outer_optimizer, self.model, start = (
            OuterOptimizer(sites, number, ["w"], budget),
            budget.store(),
            budget.store(),
        )
        for store in (self.model, start):
            store.put("w", None, [torch.full((1024,), first, dtype=torch.float64)])
        self.outer_optimizer.begin(start)

    @property
    def weights(self):
        return self.model.get("w")[-1]

    def train(self, samples, change):
        self.model.put("w", None, [self.weights + change])
        self.outer_optimizer.clock[self.outer_optimizer.site] += samples

    def push(self, to, exact=False):
        return self.outer_optimizer.push(to.outer_optimizer.site, self.model, exact)

    def answer(self, sender, push):
        return self.outer_optimizer.answer(sender.outer_optimizer.site, self.model, *push)

    def accept(self, sender, reply, since=0):
        self.outer_optimizer.accept(
            sender.outer_optimizer.site, self.model, {**reply[0], "since": since}, reply[1]
        )

    def merge(self, other, exact=False):
        self.accept(other, other.answer(self, self.push(other, exact)))


def assert_all(site, value):
    torch.testing.assert_close(site.weights, torch.full_like(site.weights, value))


def test_changes_count_by_their_samples_and_work_during_a_transfer_is_kept():
    first, second = Site(0), Site(1)
    first.train(30, 1.0)
    second.train(10, 5.0)
    push = second.push(first)
    second.train(4, 100.0)
    second.accept(first, first.answer(second, push), since=2)
    assert_all(first, 2.0)
    assert_all(second, 102.0)
    assert (first.outer_optimizer.clock, second.outer_optimizer.clock) == ([30, 10], [30, 14])


def test_the_outer_optimizer_is_torch_s_nesterov_sgd():
    first, second = (Site(n, outer_lr=0.7, outer_momentum=0.9) for n in range(2))
    weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
    sgd = torch.optim.SGD([weight], 0.7, momentum=0.9, nesterov=True)
    for change in (1.0, -3.0, 0.5):
        first.train(8, 2 * change)
        second.train(8, 0.0)
        second.merge(first)
        weight.grad = torch.tensor(-change, dtype=torch.float64)
        sgd.step()
        assert_all(second, weight.item())


def test_a_push_that_waits_for_a_whole_orbit_gives_the_mean_and_not_the_sum():
    first, second = Site(0), Site(1)
    second.train(1, 0.01)
    push = second.push(first)
    second.train(999, 0.99)
    first.train(1000, 1.0)
    second.accept(first, first.answer(second, push), since=999)
    second.merge(first)
    assert abs(first.weights - 1).max() < 0.01


def test_an_update_counts_once_whether_it_is_sent_again_or_its_site_restarts():
    first, second = Site(0), Site(1)
    first.train(10, 1.0)
    second.train(10, 3.0)
    restarted = Site(1)
    restarted.train(10, 3.0)
    restarted.outer_optimizer.resume(
        restarted.outer_optimizer.clock, restarted.outer_optimizer.origin
    )
    push = second.push(first)
    first.answer(second, push)
    assert first.answer(second, push)[0]["refused"]
    restarted.merge(first)
    for site in (first, restarted):
        assert_all(site, 2.0)
        assert site.outer_optimizer.clock == [10, 10]


def test_what_compression_drops_arrives_later():
    first, second = (Site(n, compression="int8") for n in range(2))
    small = torch.zeros(1024, dtype=torch.float64).index_fill(0, torch.tensor(1), 1e-3)
    for step in range(40):
        second.train(1, small.index_fill(0, torch.tensor(0), (-1.0) ** step))
        head, message = second.push(first)
        assert len(message.packed("w", None)) < 1600
        second.accept(first, first.answer(second, (head, message)))
    assert abs(first.weights[1] - 0.04) < 0.005


@settings(max_examples=40)
@given(st.lists(st.tuples(st.permutations(range(3)), st.integers(0, 50)), max_size=25))
def test_merges_in_any_order_stay_between_the_sites_and_end_in_one_model(events):
    sites, under_way = [Site(n, 3) for n in range(3)], {}
    for (one, other, _), samples in events:
        sites[one].train(samples, (one + 1 - sites[one].weights) * samples / 200)
        low, high = pair = tuple(sorted((one, other)))
        if pair not in under_way:
            under_way[pair] = ("push", sites[high].push(sites[low]))
        elif under_way[pair][0] == "push":
            under_way[pair] = ("reply", sites[low].answer(sites[high], under_way[pair][1]))
        else:
            sites[high].accept(sites[low], under_way.pop(pair)[1])
    assert all(-1 < site.weights[0] < 4 for site in sites)
    for _ in range(3):  # the first two are not in contact
        for other in sites[:2]:
            sites[2].merge(other, exact=True)
    assert len({fingerprint(site.model) for site in sites}) == 1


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
            assert rank == 2 or trainer._merging.facts()["clock"] == [25 * 12, 40 * 24]
            return state

    torch.testing.assert_close(states[1:3], states[:1] * 2, rtol=0, atol=0)
    assert loss_of(states[0]) < 0.7 * loss_of(unbroken.new_model().state_dict())


def test_a_site_that_restarts_from_a_checkpoint_repeats_no_update(tmp_path):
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
                relay = trainer._merging._peers
                while not ((tmp_path / "back").exists() and relay.neighbours[1].resting):
                    time.sleep(0.01)
            assert trainer.merge(60) and trainer._merging.facts()["clock"] == [120, 120]
            return trainer.state_dict(), None if rank else merged

    torch.testing.assert_close([results[0][0], results[1][0]], [results[0][1]] * 2, rtol=0, atol=0)
    with pytest.raises(loftnn.CheckpointError, match="Each site has its own.*site-0"):
        loftnn.read_weights(tmp_path)


def test_a_site_that_is_heard_before_it_can_be_reached_is_not_left_waiting(tmp_path):
    @on_ranks(2)
    def _(rank):
        def wait_and_dial_once_heard(relay):
            (tmp_path / "waiting").touch()
            if any(neighbour.resting for neighbour in relay.neighbours.values()):
                Control._start_dialling = dial
            wait(relay)

        if rank == 0:
            dial, Control._start_dialling = Control._start_dialling, lambda *_: None
            wait, SitePeers.wait = SitePeers.wait, wait_and_dial_once_heard
        with new_trainer(sites=Sites([[0], [1]])) as trainer:
            if rank:
                wait_for_file(tmp_path / "waiting")
            assert trainer.merge(60)
            (tmp_path / f"merged {rank}").touch()
            wait_for_file(tmp_path / f"merged {1 - rank}")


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
