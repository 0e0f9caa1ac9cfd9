"""The harness itself: a fault test must not pass when its fault never happened."""

import os
import signal

import pytest
from ranks import run_ranks

pytestmark = pytest.mark.faults


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("end", "options", "message"),
    [
        (lambda: None, {"dying": [1]}, "rank 1: status 0, not -9"),
        (lambda: os._exit(3), {"dying": [1]}, "rank 1: status 3, not -9"),
        (lambda: None, {"restarting": [1]}, r"\[1\] were never killed"),
        (lambda: os._exit(3), {"restarting": [1]}, "rank 1: status 3, not -9"),
        (die, {"restarting": [1]}, "Rank 1: it died"),
        (die, {}, "Rank 1: it died"),
        (lambda: 1 / 0, {"dying": [1]}, "ZeroDivisionError"),
    ],
    ids=["survives", "exits", "never restarts", "exits to restart", "dies twice", "dies", "raises"],
)
def test_a_rank_that_ends_otherwise_than_announced_fails_the_test(end, options, message):
    with pytest.raises(AssertionError, match=message):
        run_ranks(2, lambda rank: rank and end(), **options)


def test_a_killed_rank_has_no_result_and_a_restarted_one_that_of_its_second_run(tmp_path):
    def run(rank):
        if rank and not (tmp_path / str(rank)).exists():
            (tmp_path / str(rank)).touch()
            die()
        return rank

    assert run_ranks(3, run, dying=[1], restarting=[2]) == [0, None, 2]
