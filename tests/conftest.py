import gc
import os
import secrets
import sys
import tempfile

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Many images forbid bytecode, and then every command that a test starts compiles LoftNN anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
_cache = tempfile.TemporaryDirectory(prefix="loftnn-cache-")
os.environ["LOFTNN_CACHE_DIR"] = _cache.name


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that stay, so the garbage collector leaves them alone."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    import torch  # not at the top: the process that only hands out tests needs none

    torch.set_num_threads(1)


@pytest.fixture(params=["gloo", "zeromq"])
def carrier(request, monkeypatch):
    """Runs a test on each carrier of tensors. Its ranks have a token for the second."""
    if request.param == "zeromq":
        monkeypatch.setenv("LOFTNN_TOKEN", secrets.token_hex(32))
    return request.param


def _lacks_gpus(item):
    import torch

    marker = item.get_closest_marker("cuda")
    return marker is not None and torch.cuda.device_count() < marker.kwargs.get("gpus", 1)


def pytest_runtest_setup(item):
    if _lacks_gpus(item):
        pytest.skip("needs more GPUs than there are")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not _lacks_gpus(item):
        report.outcome = "failed"
        report.longrepr = f"In CI only a missing GPU excuses a skip: {report.longrepr}"
    return report


def pytest_collection_modifyitems(items):
    """On the second carrier a fault test is in a later tier, unless it is about the network."""
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "[zeromq" in item.name and item.path.parent.name != "net" and "faults" in marks:
            item.add_marker("long" if "system" in marks else "slow")
