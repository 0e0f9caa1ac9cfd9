"""Links that are really cut, under `loftnn emulate`. scenarios.py has what the devices run."""

import re
import sys

import pytest
from launching import ROOT, play, run
from unbroken import assert_unbroken, new_trainer, train

pytestmark = [pytest.mark.system, pytest.mark.faults, pytest.mark.usefixtures("carrier")]


def test_a_trainer_and_a_wrapper_sit_out_outages_of_one_and_of_both_ways(tmp_path):
    errors = play("outages", 3, tmp_path).stderr
    assert "Rank 1 waits for rank 2" in errors and "Rank 2 hears rank 1 again" in errors


def test_after_a_partition_only_the_half_with_the_lowest_rank_goes_on(tmp_path):
    errors = play("partition", 4, tmp_path, TIMEOUT_SECONDS="12").stderr
    assert re.findall("goes on with (.*?), from", errors) == ["ranks 0 and 3", "rank 0"]
    with new_trainer() as trainer:  # as if the majority had then died
        trainer.load(tmp_path / "run")
        assert trainer.steps >= 4
        assert_unbroken(trainer, train(trainer, trainer.steps + 2))


def test_a_short_soak_ends_with_the_right_weights():
    output = run(sys.executable, ROOT / "benchmarks" / "soak.py", "--faults", 12).stdout
    assert "12 faults" in output and "The weights are right" in output
