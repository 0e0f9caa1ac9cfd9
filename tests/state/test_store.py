"""Stores of named state, under a memory budget."""

import torch

from loftnn.state.store import MemoryBudget


def test_shelves_keep_to_their_room_and_cut_and_join_rows():
    budget, whole = MemoryBudget(), torch.arange(3000.0).view(6, -1)
    budget.resize(20_000)
    store = budget.store()
    for rows in (range(4), range(3, 6)):
        part = whole[rows.start : rows.stop]
        store.put("w", rows, [{"a": 1}, part, torch.tensor(7), -part])
    assert 16_000 < store.memory_bytes <= 20_000
    budget.resize(0)
    assert store.memory_bytes == 0
    for rows, part in ((None, whole), (range(2, 5), whole[2:5])):
        torch.testing.assert_close(store.get("w", rows), [{"a": 1}, part, torch.tensor(7), -part])
