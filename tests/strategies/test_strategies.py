"""Strategies, as far as they need no engine."""

import sys

import pytest
import torch
from contract import check
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks
from torch.utils.data import DistributedSampler, RandomSampler

from loftnn.errors import InputError, LoftError
from loftnn.strategies import get_strategy
from loftnn.strategies.loading import create_dataloader


@pytest.mark.parametrize(("name", "count"), [("none", 1), ("ddp", 1), ("ddp", 2), ("loft", 2)])
def test_the_built_in_strategies_keep_the_contract(name, count):
    assert (
        on_ranks(count)(lambda _: check(name, [{}]))
        == [f"{name} keeps the contract on {count}\n"] * count
    )


def test_a_missing_engine_a_wrong_name_and_a_needless_launcher_are_told(monkeypatch):
    for module, name, remedy in [
        ("deepspeed", "DeepSpeed", "pip install"),
        ("horovod.torch", "horovod", "install-horovod.sh"),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(LoftError, match=remedy):
            get_strategy(name).init()
    with pytest.raises(InputError, match="Choose among none, ddp, deepspeed, horovod, loft"):
        get_strategy("dpp")

    @on_ranks(2)
    def _(rank):
        with pytest.raises(InputError, match="each would train alone"):
            get_strategy("none").init()


@given(st.integers(1, 5), st.integers(0, 40), st.integers(1, 9))
def test_each_once_gives_every_worker_as_many_batches_and_no_sample_twice(size, more, batch_size):
    data = range(size + more)
    parts = [
        list(create_dataloader(data, batch_size, None, True, 0, (rank, size), {}))
        for rank in range(size)
    ]
    assert len(set(map(len, parts))) == 1
    assert sorted(torch.cat([batch for part in parts for batch in part]).tolist()) == list(data)
    assert all(0 < len(batch) <= max(2, batch_size) for part in parts for batch in part)


def test_a_sampler_of_the_users_is_followed_or_refused():
    def loader(sampler, shuffle=None, **options):
        return create_dataloader(
            range(20), 10, shuffle, False, 0, (1, 2), {"sampler": sampler, **options}
        )

    own, twin = (DistributedSampler(range(20), 2, 1, seed=7) for _ in range(2))
    batches = loader(own, num_workers=1)
    for epoch in range(2):
        twin.set_epoch(epoch)
        assert next(iter(batches)).tolist() == list(twin)
    for sampler in (RandomSampler(range(20)), DistributedSampler(range(20), 2, 0)):
        with pytest.raises(InputError, match="DistributedSampler for rank 1 of 2"):
            loader(sampler)
    with pytest.raises(InputError, match="decides the order"):
        loader(own, shuffle=True)
