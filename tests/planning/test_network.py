"""The routes that sums take."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import ALGORITHMS
from synthetic import chain, cost_model_of

from loftnn.planning.network import compressible_links


@given(st.lists(st.integers(0, 2), min_size=3, max_size=9))
def test_routes_cross_slow_links_as_seldom_as_possible(site_of):
    site, ranks = np.array(site_of), range(len(site_of))
    rates = np.where(site[:, None] == site, 1e9, 1e6)
    network = cost_model_of(chain([1], [], [1]), [1] * len(site), rates).network
    sites = len(set(site_of))
    for algorithm in ALGORITHMS:
        route = network.route(ranks, 1e8, algorithm)
        assert sorted(rank for group in route for rank in group) == list(ranks)
    ring = network.route(ranks, 1e8, "ring")
    assert sum(site[a] != site[b] for a, b in compressible_links(ring)) == (
        sites if sites > 1 else 0
    )
    ((hub, *_),) = network.route(ranks, 1e8, "star")
    assert site_of.count(site[hub]) == max(map(site_of.count, site_of))
    if sites == 2:  # the slow link carries each byte once in each direction
        assert network.sum_cost(network.route(ranks, 1e8)).seconds_per_byte == pytest.approx(1e-6)
