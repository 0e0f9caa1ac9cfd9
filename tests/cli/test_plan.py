"""`loftnn probe` and `loftnn plan`."""

import pytest
from commands import SHORT, in_ranks
from launching import CLUSTERS, LOFTNN, run
from PIL import Image

import loftnn


@pytest.mark.system
def test_probe_plan_and_train_work_together(tmp_path):
    cluster, plan, picture = (tmp_path / name for name in ("cluster.toml", "plan.json", "plan.png"))
    assert [status for status, _ in in_ranks(2, ["probe", "--out", cluster], tmp_path)] == [0, 0]
    assert [member.name for member in loftnn.Cluster.load(cluster).members] == ["rank-0", "rank-1"]
    arguments = [
        "plan",
        cluster,
        "--model",
        "gpt",
        "--batch-size",
        8,
        "--out",
        plan,
        "--picture",
        picture,
    ]
    ((status, output),) = in_ranks(1, arguments, tmp_path)
    assert status == 0 and "Bottleneck" in output and "A plain pipeline takes" in output, output
    assert Image.open(picture).width > 500
    (status, trained), _ = in_ranks(2, [*SHORT, "--plan", plan], tmp_path)
    assert status == 0 and output.split("\n")[1] in trained, trained


@pytest.mark.slow
def test_plan_takes_a_function_of_the_users(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torch import nn, ones\ndef make(): return nn.Linear(2, 2), (ones(4, 2), ones(4))"
    )
    output = run(
        *LOFTNN, "plan", CLUSTERS / "edge.toml", "--model", "mine:make", cwd=tmp_path
    ).stdout
    assert "for 4 samples" in output


@pytest.mark.system
def test_the_plan_command_proposes_sites_and_tells_what_fits_a_window(tmp_path):
    options = ["--model=small", "--picture=passes.png", "--out=plan.json"]
    output = run(*LOFTNN, "plan", CLUSTERS / "orbit.toml", *options, cwd=tmp_path).stdout
    assert "loftnn.Sites([[0], [1]])" in output and "'int8' or 'int4' or 'sparse'." in output
    upwards = next(line for line in output.splitlines() if line.startswith("ground to satellite"))
    assert "takes 3 windows" in upwards and upwards.endswith("fits")
    assert loftnn.Plan.load(tmp_path / "plan-site-1.json").stages[0].ranks == (1,)
    assert (tmp_path / "passes.png").stat().st_size > 1000
