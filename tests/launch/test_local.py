"""Ranks on this machine end together."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from launching import LOFTNN

from loftnn.launch.local import run_ranks


@pytest.mark.parametrize("fault", ["ctrl-c", "kill"])
@pytest.mark.system
@pytest.mark.faults
def test_no_process_is_left_after_ctrl_c_or_a_kill(fault):
    command = [*LOFTNN, "train", "gpt", "--steps", "100000", "--nproc", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as launcher:
        try:
            next(line for line in launcher.stdout if line.startswith("step 1/"))
            ranks = {int(p.environ()["RANK"]): p for p in psutil.Process(launcher.pid).children()}
            if fault == "kill":
                ranks[1].kill()
            else:
                launcher.send_signal(signal.SIGINT)
            _, errors = launcher.communicate(timeout=30)
        finally:
            launcher.kill()
    assert launcher.returncode == (137 if fault == "kill" else 130)
    assert fault != "kill" or "loftnn (rank 0): error: Rank 1 died" in errors
    assert "Traceback" not in errors and not any(rank.is_running() for rank in ranks.values())


@pytest.mark.faults
def test_the_launcher_ends_a_rank_that_outstays_a_failed_one():
    code = "import os, time; time.sleep(200) if os.environ['RANK'] == '0' else exit(3)"
    before = set(psutil.Process(os.getpid()).children())
    assert run_ranks([sys.executable, "-c", code], 2) == 3
    assert set(psutil.Process(os.getpid()).children()) <= before
