"""A trace shows where the time went."""

import json
import time

import models
import pytest
from models import build
from ranks import on_ranks
from reference import plan_of, sgd, trainer_for

from loftnn.errors import InputError
from loftnn.planning.schedule import Op
from loftnn.tools.plot import plot_trace


def test_a_trace_has_every_pass_and_message_of_all_ranks_on_one_clock(tmp_path):
    @on_ranks(3)
    def traces(rank):
        real = time.perf_counter
        time.perf_counter = lambda: real() + 1000 * rank
        task = build(models.mlp)
        with trainer_for(task, plan_of([2], [[1, 1], [1]], 2), sgd) as trainer:
            trainer.step(task.inputs, task.targets)
            with trainer.tracing() as trace:
                with pytest.raises(InputError, match="after that block"):
                    trace.save(tmp_path / "early.json")
                for _ in range(2):
                    trainer.step(task.inputs, task.targets)
        return trace

    trace = traces[0]
    assert traces[2].spans == trace.spans and len(trace.steps) == 2
    forwards = [span for span in trace.spans if span.instruction.op is Op.FORWARD]
    assert [span.rank for span in forwards] == [0] * 4 + [1] * 4 + [2] * 4
    assert all(0 <= span.start_seconds < trace.steps[-1][1] for span in forwards)
    crossing = [t for t in trace.transfers if t.sender == 0 and t.tag.startswith("microbatch")]
    assert len(crossing) == 4 and all(t.size_bytes > 2 * 8 * 8 for t in crossing)
    assert "Computing  Waiting" in trace.summary and "mean of 2" in trace.summary
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == len(trace.spans) + len(trace.transfers)
    assert min(event.get("ts", 0) for event in events) >= 0
    names = {event["name"] for event in events}
    assert {"forward 1", "reduce", "update", "gradient 0 from stage 1 to 0"} < names
    assert len(plot_trace(trace, tmp_path / "trace.png").axes) == 1
