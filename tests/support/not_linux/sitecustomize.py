"""On PYTHONPATH, this ends a process in which LoftNN uses what macOS or Windows lack."""

import os
import sys


def _is_ours(frame):
    """Whether the nearest caller outside the standard library is LoftNN."""
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith("loftnn.")


class _Platform(str):
    __hash__ = str.__hash__

    def __eq__(self, other):
        return other == "win32" if _is_ours(sys._getframe(1)) else str.__eq__(self, other)

    def __ne__(self, other):
        return other != "win32" if _is_ours(sys._getframe(1)) else str.__ne__(self, other)


def _audit(event, arguments):
    is_proc = event == "open" and str(arguments[0]).startswith("/proc")
    has_hook = event == "subprocess.Popen" and sys._getframe(1).f_locals.get("preexec_fn")
    if (is_proc or has_hook or event in ("os.fork", "os.killpg")) and _is_ours(sys._getframe(1)):
        os.write(2, f"Only Linux has {event} {arguments[:1]}\n".encode())
        os._exit(99)


sys.platform = _Platform(sys.platform)
sys.addaudithook(_audit)
del os.sched_getaffinity, os.sched_setaffinity
