"""Sites whose links come and go, under `loftnn emulate`."""

import re

import pytest
import torch
from launching import CLUSTERS, LOFTNN, play, run


def assert_one_model_with_each_sample_once(folder, count):
    ends = [torch.load(folder / f"{rank}.pt") for rank in range(count)]
    torch.testing.assert_close(ends, ends[:1] * count, rtol=0, atol=0)
    assert ends[0][1] == [12 * int((folder / f"steps-{rank}").read_text()) for rank in range(count)]


@pytest.mark.system
@pytest.mark.faults
def test_a_merge_outlasts_a_window_and_a_site_restarts_between_two(carrier, tmp_path):
    play("windows", 2, tmp_path, "cut 0 1", rate="40 Mbit/s")
    assert_one_model_with_each_sample_once(tmp_path, 2)


@pytest.mark.system
@pytest.mark.faults
def test_three_sites_that_are_never_all_in_contact_end_with_one_model(tmp_path):
    play("chain", 3, tmp_path, "cut d d")
    assert_one_model_with_each_sample_once(tmp_path, 3)


@pytest.mark.system
@pytest.mark.faults
@pytest.mark.long
def test_the_train_command_follows_contact_windows(tmp_path):
    train = [*LOFTNN, "train", "gpt", "--steps=60", "--wait=100", "--out", tmp_path]
    orbit = CLUSTERS / "orbit.toml"
    done = run(*LOFTNN, "emulate", orbit, "--time-scale=2", "--", *train, "--cluster", orbit)
    assert done.stdout.count("All sites have one model") == 2 and "are in contact" in done.stderr
    assert len(set(re.findall(r"Validation loss \S+", done.stdout))) == 1
