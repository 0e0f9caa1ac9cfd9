"""Compression loses a little, on the links where it is asked for, and never spoils a step."""

import copy
import dataclasses
import math
from pydoc_data.topics import topics

import models
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import Task, build
from ranks import on_ranks
from reference import (
    assert_covered,
    assert_same_gradients,
    backward,
    check_training,
    owned,
    plan_of,
    trainer_for,
    wrapper_for,
)
from tiers import slow
from torch import nn

import loftnn
from loftnn.comm.codecs import MASK_MAGNITUDE, decode, encode, size_ratio
from loftnn.comm.low_rank import matrices_of
from loftnn.comm.summand import Summand
from loftnn.net.packing import Layout

CODECS = ["bf16", "int8", "int4", "sparse"]
ERRORS = {"bf16": 1 / 200, "int8": 1 / 200, "int4": 1 / 13, "sparse": 1}  # of the largest value


def wide(rows):
    model = nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 64), nn.Linear(64, 10))
    return Task(model, torch.randn(rows, 16, dtype=torch.float64), torch.randint(10, (rows,)))


@given(
    st.sampled_from(CODECS),
    st.lists(st.integers(1, 40), min_size=1, max_size=4),
    st.sampled_from([torch.float16, torch.float32, torch.float64]),
    st.floats(-3, 3),
)
def test_a_tensor_comes_back_close_with_its_shape_dtype_and_layout(codec, shape, dtype, power):
    torch.manual_seed(0)
    tensor = (torch.randn(shape) * 10**power).to(dtype).transpose(0, -1)
    others = [None, [True], torch.arange(1000), torch.zeros(1000)]
    got, *rest = decode(encode([tensor, *others], codec))
    torch.testing.assert_close(got, tensor, rtol=0, atol=tensor.abs().max().item() * ERRORS[codec])
    torch.testing.assert_close(rest, others, rtol=0, atol=0)
    assert got.transpose(0, -1).is_contiguous()


@pytest.mark.parametrize("codec", CODECS)
def test_the_size_is_what_the_planner_counts_on(codec):
    tensor = torch.randn(64, 4096, generator=torch.manual_seed(0))
    size = Layout.of(encode([tensor], codec)).size_bytes
    assert size == pytest.approx(size_ratio(codec, tensor.dtype) * tensor.nbytes, rel=0.01)


@pytest.mark.parametrize("codec", ["int8", "int4"])
def test_outliers_arrive_as_they_are_and_spoil_no_other_value(codec):
    tensor = torch.randn(48, 576, generator=torch.manual_seed(0)) * 2
    usual = tensor.abs().max()
    tensor[:, 100], tensor[0, 100:103] = 300.0, torch.tensor([25000.0, -9000.0, 700.0])
    (got,) = decode(message := encode([tensor], codec, MASK_MAGNITUDE))
    assert torch.equal(got[tensor.abs() > usual], tensor[tensor.abs() > usual])
    assert (got - tensor).abs().max() < ERRORS[codec] * usual
    assert Layout.of(message).size_bytes < 1.05 * size_ratio(codec, tensor.dtype) * tensor.nbytes


@pytest.mark.parametrize("codec", CODECS[:3])
@pytest.mark.parametrize("value", [-1e4, -math.inf, torch.finfo(torch.float32).min, math.nan])
def test_a_mask_arrives_as_it_is(codec, value):
    causal, padding = torch.full((64, 64), value).triu(1), torch.zeros(64, 64)
    padding[3, -5:] = value
    for mask in (causal, padding, causal.eq(0).float()):
        got = decode(encode([mask], codec, MASK_MAGNITUDE))[0]
        torch.testing.assert_close(got, mask, rtol=1e-6, atol=0, equal_nan=True)


def test_sparse_keeps_the_largest_few_percent():
    tensor = torch.randn(3, 4096, generator=torch.manual_seed(0))
    (got,) = decode(encode([tensor], "sparse"))
    least_kept = tensor.abs().where(got != 0, math.inf).amin(1)
    assert (least_kept >= tensor.abs().where(got == 0, 0).amax(1)).all()
    assert 0.02 < got.count_nonzero() / got.numel() < 0.07
    torch.testing.assert_close(got[got != 0], tensor[got != 0], rtol=0.2, atol=0)


@given(
    st.lists(st.lists(st.integers(0, 70), max_size=3), min_size=1, max_size=5), st.integers(1, 4)
)
def test_the_chunks_of_a_sparse_summand_send_or_hold_back_all_and_decode_alike(shapes, count):
    given = torch.randn(sum(map(math.prod, shapes)), generator=torch.manual_seed(0))
    whole = Summand(given.clone(), "sparse", torch.zeros_like(given), list(matrices_of(shapes)))
    for chunk in whole.split(count):
        message = chunk.encode()
        with torch.autocast("cpu"):
            assert torch.equal(chunk.decode(message), chunk.values)
    torch.testing.assert_close(whole.values + whole.residual, given)
    assert whole.residual.norm() <= given.norm()


@pytest.mark.parametrize("overflow", [False, True])
def test_a_sparse_sum_brings_the_strongest_directions_at_once(overflow):
    torch.manual_seed(0)
    given = torch.randn(768, 12) @ torch.randn(12, 384)
    given[0, 5] = math.inf if overflow else given[0, 5]
    summand = Summand(given.flatten().clone(), "sparse", None, list(matrices_of([given.shape])))
    assert Layout.of(summand.encode()).size_bytes < 0.04 * given.nbytes
    if overflow:
        assert summand.values.isinf().nonzero().tolist() == [[5]]
    else:
        assert (summand.values - given.flatten()).norm() < 0.02 * given.norm()


@pytest.mark.parametrize("count", [2, 3])
def test_a_sparse_sum_brings_all_values_of_adapters_biases_and_narrow_layers_at_once(count):
    narrow = [(8, 576), (1536, 16), (768,), (40_000,), (96, 384), (64, 3, 7, 7), (), (0, 0)]

    @on_ranks(count)
    def _(rank):
        weights = nn.ParameterList(torch.zeros(shape) for shape in [(256, 512), *narrow])
        seeded = torch.Generator().manual_seed(0)
        given = [torch.randn(weight.shape, generator=seeded) for weight in weights]
        model = nn.ModuleList([weights])
        model.forward = lambda _: sum((w * g).sum() for w, g in zip(weights, given, strict=True))
        process = loftnn.ProcessConfiguration.from_env()
        net = loftnn.DataParallel(model, process, compression="sparse")
        net(torch.ones(1)).backward()
        close = [torch.allclose(w.grad, g, 0, 0.7) for w, g in zip(weights, given, strict=True)]
        assert close == [False] + [True] * len(narrow)


def test_factors_overflow_nothing_and_leave_unused_rows_at_zero():
    torch.manual_seed(0)
    table = torch.zeros(1000, 256).index_copy(0, torch.arange(500, 564), torch.randn(64, 256))
    for values in (
        table,
        (table * 6e4 / table.abs().max()).half(),
        torch.full((64, 64), 65504).half(),
    ):
        summand = Summand(
            values.flatten().clone(), "sparse", None, list(matrices_of([values.shape]))
        )
        summand.encode()
        assert summand.values.isfinite().all() and not summand.values[values.flatten() == 0].any()


@pytest.mark.hub
def test_int8_shrinks_the_activations_of_smollm2_to_under_30_percent():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    import transformers

    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(topics["while"], return_tensors="pt")
    with torch.no_grad():
        states = model(tokens.input_ids[:, :48], output_hidden_states=True).hidden_states
    assert states[15].abs().max() > MASK_MAGNITUDE
    for state in states:
        (got,) = decode(message := encode([state], "int8", MASK_MAGNITUDE))
        assert Layout.of(message).size_bytes < 0.3 * state.nbytes
        assert ((got - state).norm(dim=-1) < 0.015 * state.norm(dim=-1)).all()


def test_sparse_leaves_activations_exact_and_says_so_where_there_is_no_sum():
    @on_ranks(2)
    def results(rank):
        with pytest.warns(UserWarning, match="for the sums of replicas, and the plan has none"):
            return check_training(build(wide, 8), plan_of([2], [[1], [1]], 2), compression="sparse")

    assert_covered(results)


@pytest.mark.parametrize("codec", [slow("bf16"), "int8"])
def test_gradients_are_close_replicas_identical_and_fewer_bytes_travel(codec):
    @on_ranks(5)
    def results(rank):
        sent = {}
        for compression in (None, codec):
            task = build(wide, 24)
            twin, plan = copy.deepcopy(task.model), plan_of([2], [[1, 1, 1], [1, 2]], 2)
            backward(task, twin)
            with trainer_for(task, plan, compression=compression) as trainer:
                with trainer.tracing() as trace:
                    trainer.step(task.inputs, task.targets)
                sent[compression] = sum(transfer.size_bytes for transfer in trace.transfers)
                found = assert_same_gradients(owned(trainer), twin, rtol=0, atol=2e-3)
        assert sent[codec] < 1.3 * size_ratio(codec, torch.float64) * sent[None]
        return found

    assert_covered(results)


def test_only_the_links_that_the_plan_names_compress():
    @on_ranks(3)
    def results(rank):
        stages = plan_of([2], [[1, 1], [1]], 2).stages
        exact = loftnn.Plan(stages, 2, compressed_links=[])
        found = check_training(build(wide, 8), exact, compression="int8")
        with pytest.raises(loftnn.PlanError, match="plan is for compression='int8'.*None"):
            trainer_for(build(wide), loftnn.Plan(stages, compression="int8"))
        with pytest.raises(loftnn.PlanError, match="one of bf16, int8, int4, sparse; it is 'fp4'"):
            wrapper_for(build(wide), [2], [[1, 1], [1]], 1, compression="fp4")
        return found

    assert_covered(results)


@pytest.mark.parametrize("count", [2, 3])
def test_error_feedback_delivers_what_rounding_would_drop_for_good(count):
    @on_ranks(count)
    def _(rank):
        process = loftnn.ProcessConfiguration.from_env()
        net = loftnn.DataParallel(nn.Linear(4096, 1, bias=False), process, compression="int8")
        gradient = torch.full((1, 4096), 1e-3)
        gradient[0, ::16] = 1  # beside which the others round to 0
        total = torch.zeros_like(gradient)
        for _ in range(100):
            net.zero_grad()
            net(gradient).sum().backward()
            total += net.module.weight.grad
        torch.testing.assert_close(total / 100, gradient, rtol=0, atol=2e-4)


@pytest.mark.parametrize("codec", CODECS[:3])
def test_inf_and_nan_reach_the_scaler_on_every_replica_and_leave_no_trace(codec):
    @on_ranks(3)
    def _(rank):
        process = loftnn.ProcessConfiguration.from_env()
        net = loftnn.DataParallel(nn.Linear(4096, 1, bias=False), process, compression=codec)
        optimizer, scaler = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu", 64)
        for value in (math.inf, 1.0, math.nan, 1.0):
            inputs, before = torch.ones(1, 4096), net.module.weight.clone()
            inputs[0, 7] = value if rank == 1 else 1.0
            optimizer.zero_grad()
            scaler.scale(net(inputs).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            step = 0.1 * math.isfinite(value)
            torch.testing.assert_close(net.module.weight, before - step, rtol=0, atol=0.005)
        assert scaler.get_scale() == 16


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_sparse_never_hides_an_overflow(value):
    tensor = torch.randn(10_000).index_fill(0, torch.tensor(9_999), value)
    assert not decode(encode([tensor], "sparse"))[0][-1].isfinite()


def test_an_overflow_crosses_a_compressed_cut():
    @on_ranks(2)
    def _(rank):
        task = build(wide)
        task.loss_fn = lambda outputs, _: outputs.mean() * math.inf
        net = wrapper_for(task, [2], [[1], [1]], 1, compression="int8")
        net(task.inputs, task.targets)
        assert not any(parameter.grad.isfinite().all() for parameter in net.parameters())


@pytest.mark.slow
def test_an_evaluation_is_never_compressed():
    @on_ranks(2)
    def _(rank):
        task = build(models.unet)
        expected = task.loss_fn(task.model(task.inputs), task.targets).item()
        with trainer_for(task, plan_of(["middle"], [[1], [1]], 2), compression="int8") as trainer:
            assert trainer.evaluate(task.inputs, task.targets) == pytest.approx(expected, abs=1e-12)


def test_sparse_sums_deliver_all_in_the_end_whatever_the_rows_and_whoever_has_gradients():
    @on_ranks(3)
    def _(rank):
        process = loftnn.ProcessConfiguration.from_env()
        heads = nn.ModuleList(nn.Linear(1024, 2, bias=False) for _ in range(2))
        heads.forward = lambda x, place: heads[place](x)
        net = loftnn.DataParallel(heads, process, compression="sparse", all_reduce="star")
        values = torch.randn(1, 1024, generator=torch.manual_seed(0))
        total = torch.zeros(1024)
        for step in range(40):  # only the first step has a gradient to bring, and not on rank 0
            net.zero_grad()
            inputs = values.expand(1 + 9 * (step % 2), -1) * (step == 0)
            net(inputs, int(rank == 0 or step % 5 == 4)).mean().backward()
            total += 0 if heads[0].weight.grad is None else heads[0].weight.grad[0]
        torch.testing.assert_close(total, values[0] / 3, rtol=0, atol=1e-4)


def test_a_compression_that_can_have_no_effect_is_told_of():
    @on_ranks(2)
    def _(rank):
        pipeline = plan_of([2], [[1], [1]], 2)
        for plan in (pipeline, dataclasses.replace(pipeline, compressed_links=[(0, 1)])):
            with pytest.warns(match="is for the sums of replicas"):
                trainer_for(build(models.mlp), plan, compression="sparse").close()
        with pytest.warns(match="each site has one rank.*sync-compression"):
            trainer_for(
                build(models.mlp), None, compression="int8", sites=loftnn.Sites([[0], [1]])
            ).close()
