"""A job whose ranks can be lost, and can join it again while it runs."""

from collections.abc import Sequence

import torch

from loftnn.comm.job import Job
from loftnn.comm.rendezvous import Group
from loftnn.configuration import ProcessConfiguration, Recovery
from loftnn.recovery.membership import Invited, Membership


class RecoverableJob(Job):
    """A job with a membership. A rank that finds it under way is `rejoining`, and starts alone."""

    recovers, purpose = True, "recovery"

    def abort(self, error: BaseException) -> None:
        """Ctrl-C on one rank ends the job. After any other error the rest go on without it."""
        if isinstance(error, KeyboardInterrupt):
            self.membership.end_job(f"Rank {self.process.rank} was interrupted (Ctrl-C).")
        super().abort(error)

    def _join(self, ranks: Sequence[int]) -> None:
        assert self.rendezvous is not None
        self.membership = Membership(self.rendezvous, ranks if self.purpose == "sites" else None)
        self._undo.callback(self.membership.close)
        if lobby := self.rendezvous.lobby:
            lobby.recovers = True
        try:
            super()._join(ranks)
            self.membership.begin(self.transport.peers)
        except Invited:
            self.rejoining = True
            if lobby:
                lobby.has_met = True
            self.connect(Group([self.identity], [self.card()]))

    def _check_wait(self) -> None:
        self.membership.check_invitation()


def join(process: ProcessConfiguration, device: torch.device, recovery: Recovery | None) -> Job:
    """Joins the launcher's job, as one that outlives losses if `recovery` asks for that."""
    return (RecoverableJob if recovery and process.world_size > 1 else Job)(process, device)
