"""Slow work says that it is under way, and quick work says nothing."""

import logging
import time

from loftnn import progress_bar


def test_only_work_that_outlasts_the_quiet_time_is_announced(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "loftnn")
    monkeypatch.setattr(progress_bar, "QUIET_SECONDS", 600)
    with progress_bar.progress("Quick"):
        pass
    monkeypatch.setattr(progress_bar, "QUIET_SECONDS", 0.01)
    with progress_bar.progress("Slow"):
        deadline = time.monotonic() + 30
        while not caplog.messages and time.monotonic() < deadline:
            time.sleep(0.01)
    assert caplog.messages == ["Slow"]
