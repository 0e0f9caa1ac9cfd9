"""What every strategy promises. A launcher runs this on two workers: contract.py NAME [OPTIONS]"""

import copy
import json
import sys

import pytest
import torch
from torch import nn

from loftnn.errors import InputError, LoftError
from loftnn.strategies import distributed_resources_available, get_strategy


def check_collectives(strategy):
    rank, size = strategy.global_rank(), strategy.global_world_size()
    assert (strategy.local_rank(), strategy.local_world_size()) == (rank, size)
    assert strategy.is_main_worker == (rank == 0) and distributed_resources_available() == (
        size > 1
    )
    strategy.barrier()
    gathered = strategy.gather(torch.full((rank + 1,), rank))
    assert gathered is None if rank else [t.tolist() for t in gathered] == [[0], [1, 1]][:size]
    everyone = [{"rank": n, "pair": (n, "é")} for n in range(size)]
    assert strategy.allgather_obj(everyone[rank]) == everyone
    assert strategy.gather_obj(everyone[rank], size - 1) == (everyone if rank == size - 1 else None)
    assert strategy.broadcast_obj(everyone[rank], size - 1) == everyone[-1]
    assert strategy.broadcast_obj(None) is None
    with pytest.raises(InputError, match="cannot be sent"):
        strategy.allgather_obj(print if rank == 0 else 1)


def check_samples(strategy):
    """The same under every strategy."""
    loader = strategy.create_dataloader(range(5), batch_size=2)
    epochs = [strategy.allgather_obj(torch.cat(list(loader)).tolist()) for _ in range(3)]
    for number, epoch in enumerate(epochs):
        order = torch.randperm(5, generator=torch.Generator().manual_seed(number)).tolist()
        assert epoch == ([order] if len(epoch) == 1 else [order[::2], [*order[1::2], order[0]]])
    assert epochs[0] != epochs[1]
    once = strategy.create_dataloader(range(5), each_once=True)
    parts = strategy.allgather_obj([batch.tolist() for batch in once])
    assert sorted(n for part in parts for batch in part for n in batch) == [0, 1, 2, 3, 4]
    assert len(set(map(len, parts))) == 1


def check_training(strategy, options):
    rank, size = strategy.global_rank(), strategy.global_world_size()

    def learner(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.002, momentum=0.9)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def step(model, optimizer, scheduler, batches):
        optimizer.zero_grad()
        for inputs, targets in batches:
            nn.functional.mse_loss(model(inputs), targets).backward()
        gradients = [p.grad.clone() for p in model.parameters() if p.grad is not None]
        optimizer.step()
        scheduler.step()
        return gradients

    reference, ours = learner(0), strategy.distributed(*learner(rank), **copy.deepcopy(options))
    torch.manual_seed(0)
    for count in (1, 1, 2, 1, 1):  # the third accumulates
        batches = [(torch.randn(8, 6), 30 * torch.randn(8, 2)) for _ in range(count)]
        expected = step(*reference, batches)
        assert nn.utils.get_total_norm(expected) > 2  # so that any clipping would show
        if count == 2:
            ours[1].load_state_dict(copy.deepcopy(ours[1].state_dict()))
        got = step(*ours, [(x[rank::size], y[rank::size]) for x, y in batches])
        if not options.get("config_params", {}).get("zero_optimization", {}).get("stage"):
            torch.testing.assert_close(got, expected)
    torch.testing.assert_close(strategy.full_state_dict(), dict(reference[0].state_dict()))
    assert ours[1].param_groups[0]["lr"] == reference[1].param_groups[0]["lr"]


def check(name, options):
    strategy = get_strategy(name)
    with pytest.raises(LoftError, match=r"Call strategy.init\(\) first"):
        strategy.global_rank()
    strategy.init()
    check_collectives(strategy)
    check_samples(strategy)
    for one in options:
        check_training(strategy, one)
    with pytest.raises(InputError, match="no option 'colour'"):
        strategy.distributed(
            model := nn.Linear(1, 1), torch.optim.SGD(model.parameters()), colour=1
        )
    size = strategy.global_world_size()
    strategy.clean_up()
    return f"{name} keeps the contract on {size}\n"


if __name__ == "__main__":
    sys.stdout.write(check(sys.argv[1], json.loads(sys.argv[2]) if sys.argv[2:] else [{}]))
