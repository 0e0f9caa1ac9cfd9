"""Links that are really cut, under `loftnn emulate`. scenarios.py has what the devices run."""

import re
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from launching import CLUSTERS, LOFTNN, ROOT, losses, run
from safetensors.torch import load_file

pytestmark = pytest.mark.system


def play(name, count, folder, *faults, rate="1 Gbit/s", **variables):
    (folder / "cluster.toml").write_text(
        f'[[device]]\nname = "d"\nspeed = 1\ncount = {count}\n[default_link]\nrate = "{rate}"'
    )
    options = [f"--fault=0s: {fault}" for fault in faults]
    scenario = [sys.executable, ROOT / "tests" / "scenarios.py", name, folder]
    return run(*LOFTNN, "emulate", folder / "cluster.toml", *options, "--", *scenario, **variables)


def assert_one_model_with_each_sample_once(folder, count):
    ends = [torch.load(folder / f"{rank}.pt") for rank in range(count)]
    torch.testing.assert_close(ends, ends[:1] * count, rtol=0, atol=0)
    assert ends[0][1] == [12 * int((folder / f"steps-{rank}").read_text()) for rank in range(count)]


def test_a_trainer_and_a_wrapper_sit_out_outages_of_one_and_of_both_ways(tmp_path):
    errors = play("outages", 3, tmp_path).stderr
    assert "Rank 1 waits for rank 2" in errors and "Rank 2 hears rank 1 again" in errors


def test_after_a_partition_only_the_half_with_the_lowest_rank_goes_on(tmp_path):
    errors = play("partition", 4, tmp_path, TIMEOUT_SECONDS="12").stderr
    assert re.findall("goes on with (.*?), from", errors) == ["ranks 0 and 3", "rank 0"]


def test_a_short_soak_ends_with_the_right_weights():
    output = run(sys.executable, ROOT / "benchmarks" / "soak.py", "--faults", 7).stdout
    assert "7 faults" in output and "The weights are right" in output


def test_a_merge_outlasts_a_window_and_a_site_restarts_between_two(tmp_path):
    play("windows", 2, tmp_path, "cut 0 1", rate="40 Mbit/s")
    assert_one_model_with_each_sample_once(tmp_path, 2)


def test_three_sites_that_are_never_all_in_contact_end_with_one_model(tmp_path):
    play("chain", 3, tmp_path, "cut d d")
    assert_one_model_with_each_sample_once(tmp_path, 3)


def test_the_train_command_follows_contact_windows(tmp_path):
    train = [*LOFTNN, "train", "gpt", "--steps=60", "--wait=100", "--out", tmp_path]
    orbit = CLUSTERS / "orbit.toml"
    done = run(*LOFTNN, "emulate", orbit, "--time-scale=2", "--", *train, "--cluster", orbit)
    assert done.stdout.count("All sites have one model") == 2 and "are in contact" in done.stderr
    assert len(set(re.findall(r"Validation loss \S+", done.stdout))) == 1


def test_sigterm_saves_and_resume_ends_where_an_unbroken_run_does(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # At the default rate, rounding alone parts two runs by 0.01, also in plain PyTorch.
    options = ["--steps=40", "--batch-size=8", "--lr=2e-4"]
    train = [*LOFTNN, "train", "gpt", *options, "--resume", "--out"]
    run(*train, tmp_path / "whole")
    command = [*train, tmp_path / "parts", "--nproc=2", "--parallelism=pipeline"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 4/"))
        process.send_signal(signal.SIGTERM)
        assert "Go on with --resume" in process.stdout.read() and process.wait() == 143
    assert "trained with --seed 0" in run(*train, tmp_path / "parts", "--seed=1", status=1).stderr
    assert losses(run(*train, tmp_path / "parts").stdout)
    ends = [load_file(tmp_path / name / "model.safetensors") for name in ("whole", "parts")]
    for name in (name for name in ends[0] if name.endswith("weight")):
        torch.testing.assert_close(ends[0][name], ends[1][name], rtol=0, atol=2e-5)


def test_local_ranks_go_on_without_a_killed_one():
    command = [
        *LOFTNN,
        "train",
        "gpt",
        "--steps=40",
        "--nproc=2",
        "--recover",
        "--parallelism=pipeline",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 4/"))
        children = psutil.Process(process.pid).children()
        next(child for child in children if child.environ()["RANK"] == "0").kill()
        assert "Validation loss" in process.stdout.read() and process.wait() == 0
