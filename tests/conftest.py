import os
import tempfile

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
_cache = tempfile.TemporaryDirectory(prefix="loftnn-cache-")
os.environ["LOFTNN_CACHE_DIR"] = _cache.name


def _lacks_gpus(item):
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
