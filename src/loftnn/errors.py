"""Every error that LoftNN raises, and its warning of a result that is not exact."""


class LoftError(Exception):
    """The base of all LoftNN errors."""


class InputError(LoftError, ValueError):
    """An argument, a batch or a file cannot be used, or differs between ranks."""


class PlanError(LoftError, ValueError):
    """A plan does not fit the model or the ranks, or no plan can be found."""


class CaptureError(PlanError):
    """The model cannot be cut into stages. Plans with one stage still run."""


class CheckpointError(LoftError):
    """A checkpoint cannot be written, or is damaged, newer or another model's. Nothing changed."""


class NoCheckpointError(CheckpointError):
    """The folder holds no checkpoint, which lets a script tell a first run from a damaged one."""


class RankFailedError(LoftError):
    """Another rank raised an exception. The call left no trace, and the next one can work."""


class PeerLostError(LoftError):
    """Another rank died, left, never arrived or stayed silent past the timeout."""


class InexactWarning(UserWarning):
    """Training will not give the result of one process. As an error, it comes before the update."""
