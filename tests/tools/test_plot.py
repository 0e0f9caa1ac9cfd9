"""Pictures of models."""

import models
from models import build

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
