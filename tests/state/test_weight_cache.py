"""The cache of received weights, in its first format."""

from pathlib import Path

import torch

from loftnn.state import weight_cache


def test_a_cache_of_format_1_opens(monkeypatch):
    monkeypatch.setenv("LOFTNN_CACHE_DIR", str(Path(__file__).parents[1] / "fixtures" / "cache-1"))
    value = torch.arange(6, dtype=torch.bfloat16).view(2, 3)
    assert torch.equal(weight_cache.load(weight_cache.key_of(value)), value)
    assert weight_cache.load(weight_cache.key_of(value.view(3, 2))) is None
    assert weight_cache.recall(["topic"]) == {"steps": 3}
