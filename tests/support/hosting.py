"""Running `loftnn host` and `loftnn join`, each as a machine with a folder of its own."""

import os
import re
import subprocess
import time
from pathlib import Path

import psutil
from launching import LOFTNN

from loftnn.host import free_port

SECONDS = 400


class Device:
    """A command whose output goes to a file. `before` are words in front of it."""

    def __init__(self, folder, *arguments, before=(), **variables):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._log = folder, folder / f"{time.monotonic_ns()}.log"
        own = {"PYTHONPATH": "", "TIMEOUT_SECONDS": "120", "OMP_NUM_THREADS": "1"}
        own["LOFTNN_CACHE_DIR"] = str(folder / "cache")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*before, *LOFTNN, *map(str, arguments)],
                stdout=log,
                stderr=log,
                cwd=folder,
                env={**os.environ, **own, **variables},
            )

    @property
    def output(self):
        return self._log.read_text()

    @property
    def invitation(self):
        return self.wait_for(r"loftnn join (\S+@\S+)")[1]

    def wait_for(self, pattern):
        deadline = time.monotonic() + SECONDS
        while True:
            is_over = self.process.poll() is not None or time.monotonic() > deadline
            if found := re.search(pattern, self.output):
                return found
            assert not is_over, self.output
            time.sleep(0.02)

    def ends(self, status=0):
        assert self.process.wait(SECONDS) == status, self.output
        return self.output

    def child(self):
        return psutil.Process(self.process.pid).children()[0]


class Devices:
    """Starts devices, and ends those that are left."""

    def __init__(self, root):
        self._root, self._started = Path(root), []

    def start(self, name, *arguments, **options):
        self._started.append(Device(self._root / name, *arguments, **options))
        return self._started[-1]

    def host(self, count, *command, **options):
        place = "--address", "127.0.0.1", "--port", free_port()
        return self.start("host", "host", "--devices", count, *place, "--", *command, **options)

    def join(self, name, host, *command, **options):
        words = ["--", *command] if command else []
        return self.start(name, "join", host.invitation, *words, **options)

    def close(self):
        for device in self._started:
            if device.process.poll() is None:
                children = psutil.Process(device.process.pid).children(recursive=True)
                for process in (device.process, *children):
                    process.kill()
                device.process.wait()
