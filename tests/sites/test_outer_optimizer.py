"""The arithmetic of merging between sites."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loftnn import Sites
from loftnn.sites.outer_optimizer import OuterOptimizer, fingerprint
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

    def answer(self, sender, push, since=0, **more):
        head = {**push[0], "since": since, **more}
        return self.outer_optimizer.answer(sender.outer_optimizer.site, self.model, head, push[1])

    def accept(self, sender, reply):
        self.outer_optimizer.accept(sender.outer_optimizer.site, self.model, *reply)

    def merge(self, other, exact=False, **more):
        self.accept(other, other.answer(self, self.push(other, exact), **more))


def assert_all(site, value):
    torch.testing.assert_close(site.weights, torch.full_like(site.weights, value))


def test_changes_count_by_their_samples_and_work_during_a_transfer_is_kept():
    first, second = Site(0), Site(1)
    first.train(30, 1.0)
    second.train(10, 5.0)
    push = second.push(first)
    second.train(4, 100.0)
    second.accept(first, first.answer(second, push, since=2))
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


@pytest.mark.parametrize(
    ("change", "short", "expected"),
    [(-3.0, (31, 11), -1.0), (-3.0, (30, 50), -3.0), (-3.0, (50, 10), -3.0), (3.0, (50, 50), 3.75)],
)
def test_opposed_changes_of_a_short_round_weigh_the_same_and_get_no_momentum(
    change, short, expected
):
    first, second = (Site(n, outer_momentum=0.5) for n in range(2))
    first.train(10, 1.0)
    second.train(30, change)
    second.merge(first, short=short)
    assert_all(first, expected), assert_all(second, expected)


def opposed(count=2):
    first, second, *_ = sites = [Site(n, count) for n in range(count)]
    first.train(10, 1.0)
    second.train(10, -1.0)
    second.merge(first, short=(50, 50))
    return sites


AT_THE_END = {"short": (50, 50), "has stopped": True}


def test_of_opposed_sites_only_the_last_few_steps_of_one_alone_are_left_out():
    first, second = opposed()
    for samples, options, expected in ((10, {"short": (50, 50)}, 1), (60, AT_THE_END, 2)):
        second.train(samples, 1.0)
        second.merge(first, **options)
        assert_all(first, expected)
    for site, exact in ((second, False), (first, True)):
        site.train(10, 1.0)
        second.merge(first, exact, **AT_THE_END)
        assert_all(first, 2.0), assert_all(second, 2.0)
    for _ in range(10):  # it trains on
        second.train(10, 1.0)
        second.merge(first, **AT_THE_END)
    assert_all(first, 11.0), assert_all(second, 11.0)


@pytest.mark.parametrize("through", [0, 1])
def test_opposed_sites_never_leave_out_a_third_one_s_work(through):
    first, second, third = sites = opposed(3)
    third.merge(first)
    third.train(20, 1.0)
    third.merge(sites[through], exact=True)
    second.merge(first, exact=not through, **AT_THE_END)
    for site in sites:
        assert_all(site, 1.0)


def test_a_push_that_waits_for_a_whole_orbit_gives_the_mean_and_not_the_sum():
    first, second = Site(0), Site(1)
    second.train(1, 0.01)
    push = second.push(first)
    second.train(999, 0.99)
    first.train(1000, 1.0)
    second.accept(first, first.answer(second, push, since=999))
    second.merge(first)
    assert abs(first.weights - 1).max() < 0.01


def test_an_update_counts_once_whether_it_is_sent_again_or_its_site_restarts():
    first, second = Site(0), Site(1)
    first.train(10, 1.0)
    second.train(10, 3.0)
    restarted = Site(1)
    restarted.train(10, 3.0)
    restarted.outer_optimizer.resume(restarted.outer_optimizer.state())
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


@pytest.mark.parametrize("later_merges", [0, 150])
@pytest.mark.parametrize("is_stale", [False, True])
def test_sparse_merges_bring_the_mean_of_an_orbit_in_the_end(later_merges, is_stale):
    first, second = (Site(n, compression="sparse") for n in range(2))
    changes = torch.randn(2, 1024, generator=torch.manual_seed(0), dtype=torch.float64)
    second.train(1, 0.0)
    push = second.push(first) if is_stale else None
    first.train(1000, changes[0])
    second.train(999, changes[1])
    push = push or second.push(first)
    second.accept(first, reply := first.answer(second, push, since=999 * is_stale))
    assert len(reply[1].packed("w", None)) < 1024
    for _ in range(later_merges):
        first.train(1, 0.0)
        second.train(1, 0.0)
        second.merge(first)
    second.merge(first, exact=True)
    assert torch.equal(first.weights, second.weights)
    assert (first.weights - changes.mean(0)).norm() < 0.12 * changes.mean(0).norm()


def test_what_sparse_merges_hold_back_outlasts_a_restart_of_both_sites():
    first, second = sites = [Site(n, compression="sparse") for n in range(2)]
    for number, site in enumerate(sites):
        site.train(1000, (torch.arange(1024) % 2 == number).double())
    second.merge(first)
    for site in sites:
        site.outer_optimizer.resume(json.loads(json.dumps(site.outer_optimizer.state())))
    first.train(10, 0.0)
    second.merge(first)
    assert torch.equal(first.weights, second.weights) and first.weights.min() > 0.24


@pytest.mark.parametrize("compression", ["int8", "sparse"])
@pytest.mark.parametrize("is_stale", [False, True])
def test_the_work_of_an_orbit_is_not_taken_for_divergence(compression, is_stale):
    first, second = (Site(n, first=0.01, compression=compression) for n in range(2))
    seeded = torch.manual_seed(0)

    def train(site, samples):
        site.train(samples, 1e-4 * samples * torch.randn(1024, generator=seeded))

    for samples in [1] * 20 + [1000] + [1] * 40:
        since = (samples - 1) * is_stale
        train(first, samples), train(second, samples - since)
        push = second.push(first)
        train(second, since)
        assert not first.outer_optimizer.objection(1, first.model, *push)
        reply = first.answer(second, push, since)
        assert not second.outer_optimizer.objection(0, second.model, *reply)
        second.accept(first, reply)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.permutations(range(3)), st.integers(0, 50)), max_size=25),
    st.sampled_from([None, "sparse"]),
)
def test_merges_in_any_order_stay_between_the_sites_and_end_in_one_model(events, compression):
    sites, under_way = [Site(n, 3, compression=compression) for n in range(3)], {}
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
