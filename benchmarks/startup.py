"""From the command to the end of the first step: ResNet-18 on 3 local ranks, cold and warm.

venv/bin/python benchmarks/startup.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

COMMAND = [sys.executable, "-m", "loftnn", "train", "vision", "--nproc", "3", "--steps", "1000"]


def seconds_to_first_step(cache):
    start, environment = time.perf_counter(), {**os.environ, "LOFTNN_CACHE_DIR": cache}
    with subprocess.Popen(
        COMMAND, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=environment
    ) as run:
        next(line for line in run.stdout if line.startswith("step 1/"))
        seconds = time.perf_counter() - start
        run.terminate()
    return seconds


if __name__ == "__main__":
    pairs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            pairs.append([seconds_to_first_step(folder) for _ in range(2)])
    cold, warm = map(statistics.median, zip(*pairs, strict=True))
    print(f"Cold {cold:.1f} s, warm {warm:.1f} s (medians of {len(pairs)})")
