"""Pictures of models and of plans."""

import models
from models import build
from synthetic import chain, cost_model_of

from loftnn import Plan, Stage
from loftnn.planning.cost_model import Problem
from loftnn.tools.plan_picture import draw_plan
from loftnn.tools.plot import plot_model, plot_parameters_by_layer


def test_the_pictures_of_a_model_show_its_layers_and_skips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = build(models.unet)
    flows, sizes = plot_model(task.model, "a $net", task.inputs).axes
    assert len(sizes.patches) == 18 and sum(line.get_xdata().any() for line in flows.lines) == 2
    (axes,) = plot_parameters_by_layer(task.model).axes
    assert sum(bar.get_width() for bar in axes.patches) == sum(
        p.numel() for p in task.model.parameters()
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "a $net.png",
        "parameters_by_layer.png",
    ]


def test_the_picture_of_a_returning_plan_shows_a_rank_in_each_of_its_stages():
    problem = Problem(cost_model_of(chain([0.01] * 4, [1e3] * 3, [1e5] * 4), [1, 1], 1e7), 8)
    plan = Plan([Stage(0, [0]), Stage(1, [1]), Stage(3, [0])], 4)
    boxes = [text for text in draw_plan(plan, problem).axes[0].texts if "speed" in text.get_text()]
    first, middle, last = (box.get_text() for box in boxes)
    assert first == last != middle
