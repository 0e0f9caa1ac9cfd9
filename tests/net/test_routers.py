"""Real routers, firewalls and changes of address. networks.py has what the machines run."""

import sys

import pytest
from launching import ISOLATED, ROOT, run

pytestmark = [pytest.mark.system, pytest.mark.faults]


def play(name, folder):
    return run(*ISOLATED, sys.executable, ROOT / "tests" / "support" / "networks.py", name, folder)


def test_two_bare_joins_behind_routers_train_to_one_process_s_weights_and_show_nothing(tmp_path):
    assert play("routers", tmp_path).stdout.count("This device is rank") == 2


def test_a_death_behind_a_router_is_noticed_long_before_the_timeout(tmp_path):
    play("death_behind_a_router", tmp_path)


@pytest.mark.parametrize("name", ["device_moves", "site_moves"])
def test_a_rank_comes_back_at_another_address(carrier, name, tmp_path):
    errors = play(name, tmp_path).stderr
    assert errors.count("This job has no token") == (carrier == "gloo")


def test_a_dropped_connection_is_dialled_again_and_dropped_packets_name_the_link(carrier, tmp_path):
    assert "heartbeats pass. It is dialled again" in play("drops", tmp_path).stderr
