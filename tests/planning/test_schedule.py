import itertools
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from loftnn import Plan, Stage
from loftnn.plan import homes_of
from loftnn.planning.pieces import cut_into_pieces, split
from loftnn.planning.schedule import WAITS_FOR, Agenda, Op, Wiring, in_flight_for, make_schedule


@st.composite
def steps(draw):
    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=5))
    ranks = iter(draw(st.permutations(range(sum(sizes)))))
    groups = [list(itertools.islice(ranks, size)) for size in sizes]
    groups = draw(st.permutations(groups + draw(st.lists(st.sampled_from(groups), max_size=4))))
    stages = [
        Stage(
            number,
            draw(st.permutations(group)),
            draw(st.lists(st.integers(1, 9), min_size=len(group), max_size=len(group))),
            in_flight=draw(st.none() | st.integers(1, 8)),
            deferred=draw(st.none() | st.integers(0, 8)),
        )
        for number, group in enumerate(groups)
    ]
    plan = Plan(stages, draw(st.integers(1, 9)))
    pairs = itertools.combinations(range(len(groups)), 2)
    crossings = tuple(pair for pair in pairs if draw(st.booleans()))
    pairs = itertools.permutations(sorted(set(homes_of(plan))), 2)
    wiring = Wiring(crossings, tuple(pair for pair in pairs if draw(st.booleans())))
    rows = draw(st.integers(1, 40))
    pieces = cut_into_pieces(plan, rows, draw(st.integers(1, 3)))
    in_flight = [draw(st.integers(1, 8)) for _ in groups]
    return plan, wiring, rows, make_schedule(plan, wiring, pieces, in_flight, draw(st.booleans()))


@settings(max_examples=400)
@given(steps(), st.integers().map(random.Random))
def test_no_schedule_deadlocks_in_any_order_of_arrivals_and_every_message_is_read_once(step, draw):
    plan, _, _, schedule = step
    agendas, mail = {rank: Agenda(todo) for rank, todo in schedule.items()}, set()

    def is_ready(rank, instruction):
        op, _, rows, peer, stage, _ = instruction
        if op is Op.REDUCE:
            waiting = (agendas[other].choices() for other in plan.stages[stage].ranks)
            return all(choices in ([], [instruction]) for choices in waiting)
        return op not in WAITS_FOR or (instruction.tag, peer, rank, rows) in mail

    done = Counter()
    while left := [(rank, i) for rank, agenda in agendas.items() for i in agenda.choices()]:
        ready = [choice for choice in left if is_ready(*choice)]
        assert ready, "deadlock"
        rank, instruction = draw.choice(ready)
        op, _, rows, peer, stage, _ = instruction
        assert rank in plan.stages[stage].ranks
        if op in WAITS_FOR:
            mail.remove((instruction.tag, peer, rank, rows))
        elif op in WAITS_FOR.values():
            assert all(key[:3] != (instruction.tag, rank, peer) for key in mail)
            mail.add((instruction.tag, rank, peer, rows))
        agendas[rank].remove(instruction)
        done[rank] += 1
    assert not mail and all(done[rank] == len(todo) for rank, todo in schedule.items())


@settings(max_examples=200)
@given(steps())
def test_each_stage_passes_each_row_once_and_keeps_to_its_number_in_flight(step):
    plan, wiring, rows, schedule = step
    trains = any(
        i.op in (Op.BACKWARD, Op.BACKWARD_INPUTS) for todo in schedule.values() for i in todo
    )
    for number, stage in enumerate(plan.stages):
        own = {rank: [i for i in schedule[rank] if i.stage == number] for rank in stage.ranks}
        todo = list(itertools.chain(*own.values()))

        def covered(*ops, todo=todo):
            return Counter(row for i in todo if i.op in ops for row in i.rows)

        sources = sum(sink == number for _, sink in wiring.crossings)
        assert covered(Op.FORWARD) == Counter(range(rows))
        assert covered(Op.RECEIVE) == Counter(list(range(rows)) * sources)
        assert covered(Op.BACKWARD, Op.BACKWARD_INPUTS) == Counter(range(rows * trains))
        for rank in stage.ranks:
            halves = (Op.BACKWARD_INPUTS, Op.BACKWARD_WEIGHTS)
            ops = [i.op for i in own[rank] if i.op in halves]
            assert not ops or ops.index(Op.BACKWARD_WEIGHTS) == len(ops) - 1 > 0
        if trains and stage.in_flight:
            change = {Op.FORWARD: 1, Op.BACKWARD: -1, Op.BACKWARD_INPUTS: -1}
            for rank in stage.ranks:
                held = itertools.accumulate(change.get(i.op, 0) for i in own[rank])
                assert max(held, default=0) <= stage.in_flight


@given(st.integers(1, 200), st.lists(st.integers(1, 50), min_size=1, max_size=6), st.integers(1, 4))
def test_rows_are_split_by_share_into_parts_that_can_be_used(rows, shares, least):
    counts = split(rows, shares, least)
    assert sum(counts) == rows and all(n == 0 or n >= min(least, rows) for n in counts)
    exact = [rows * share / sum(shares) for share in shares]
    assert all(abs(n - part) < 1 for n, part in zip(split(rows, shares), exact, strict=True))


def test_a_slow_link_puts_more_in_flight():
    assert in_flight_for([1, 1, 1], [0, 0]) == [3, 2, 1]
    assert in_flight_for([1, 1, 1], [4, 0]) == [7, 2, 1]
