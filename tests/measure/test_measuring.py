"""Profiles, probes, and planning for a cluster file."""

import copy
import random
from collections import Counter

import models
import numpy as np
import pytest
import torch
from launching import CLUSTERS
from models import build
from ranks import on_ranks
from reference import assert_covered, check_training, sgd, trainer_for

import loftnn
from loftnn.engine.problems import problem_for
from loftnn.graph.state import ModelState
from loftnn.measure import survey
from loftnn.measure.links import complete_link_tables, probed_pairs


@pytest.fixture
def starlink(monkeypatch, tmp_path):
    monkeypatch.setenv("LOFTNN_CACHE_DIR", str(tmp_path / "cache"))
    return loftnn.Cluster.load(CLUSTERS / "starlink.toml")


def test_profiling_changes_nothing_and_is_cached_by_model(starlink, tmp_path, monkeypatch):
    def plan(task):
        return loftnn.make_plan(task.model, (task.inputs, task.targets), starlink)

    task, runs, real = build(models.mlp, dropout=0.5), [], survey.profile
    task.model.insert(1, torch.nn.BatchNorm1d(8).double())
    monkeypatch.setattr(survey, "profile", lambda *args: runs.append(1) or real(*args))
    before, generators = (
        copy.deepcopy(task.model.state_dict()),
        (torch.get_rng_state(), random.getstate()),
    )
    first = plan(task)
    torch.testing.assert_close(task.model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(generators[0], torch.get_rng_state()) and generators[1] == random.getstate()
    assert all(parameter.grad is None for parameter in task.model.parameters())
    assert plan(task) == first and first.stages[0].ranks == (0,) and len(runs) == 1
    (file,) = (tmp_path / "cache").iterdir()
    file.write_text(file.read_text()[:-20])
    plan(task), plan(build(models.mlp))
    assert len(runs) == 3


def test_the_measured_bytes_are_those_of_the_model(starlink):
    task = build(models.mlp)
    sample = (task.inputs, task.targets)
    problem = problem_for(ModelState(task.model), sample, starlink, loftnn.PlanOptions(), None, sgd)
    sizes = problem.cost_model.costs.sizes
    assert sizes.parameters.tolist() == [56 * 8, 0, 72 * 8, 0, 72 * 8, 0, 90 * 8]
    assert [crossing.bytes_per_row for crossing in sizes.values] == [64] * 6
    # The input, and the outputs of tanh, of the dropout that does nothing, of ReLU and the softmax.
    assert sizes.saved.tolist() == [[48, 64, 0, 0, 64, 64, 80], [0] * 7]
    assert problem.cost_model.costs.optimizer_bytes_per_byte == 0
    adam = problem_for(ModelState(task.model), sample, starlink, loftnn.PlanOptions())
    assert adam.cost_model.costs.optimizer_bytes_per_byte == pytest.approx(2, abs=0.05)


def test_a_sparse_sum_is_priced_as_int4_as_far_as_the_trained_weights_are_narrow(starlink):
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 8))

    def sparse_over_int4():
        sample = torch.randn(8, 512), torch.randint(8, (8,))
        problem = problem_for(ModelState(model), sample, starlink, loftnn.PlanOptions())
        ratios = problem.cost_model.costs.size_ratios
        return ratios["sparse"][0] / ratios["int4"][0]

    assert sparse_over_int4() < 0.35
    model[0].requires_grad_(False)
    assert sparse_over_int4() == 1


@pytest.mark.slow
def test_a_saved_plan_trains_its_model_and_refuses_another(starlink, tmp_path):
    with torch.device("meta"):
        task = models.gpt(8)
    sample = models.tokens(8)
    options = loftnn.PlanOptions("exact", 2, parallelism="pipeline")
    loftnn.make_plan(task.model, sample, starlink, options, task.loss_fn).save(
        tmp_path / "plan.json"
    )

    @on_ranks(2)
    def results(rank):
        plan = loftnn.Plan.load(tmp_path / "plan.json")
        with pytest.raises(loftnn.PlanError, match="made for GPT with .* this model is Sequential"):
            trainer_for(build(models.mlp), plan)
        check_training(build(models.gpt), loftnn.PlanOptions(cluster=starlink))
        return check_training(build(models.gpt), plan)

    assert_covered(results)


def test_a_large_cluster_is_probed_sparsely_and_the_rest_is_inferred():
    assert len(list(probed_pairs(6))) == 15
    pairs = list(probed_pairs(96))
    assert len(pairs) == len(set(pairs)) and max(Counter(np.ravel(pairs)).values()) <= 18
    for site in (np.arange(96) // 20, np.arange(96) % 3):
        rates = np.where(site[:, None] == site, 1e8, 1e6 * (1 + (site[:, None] > site)))
        measured = [[] for _ in site]
        for a, b in [*pairs, *(pair[::-1] for pair in pairs)]:
            measured[a].append((b, rates[a, b], 1e4 / max(rates[a, b], rates[b, a])))
        found, delays = complete_link_tables(measured)
        assert np.array_equal(found > 1e7, rates > 1e7) and np.array_equal(
            delays < 1e-3, rates > 1e7
        )
