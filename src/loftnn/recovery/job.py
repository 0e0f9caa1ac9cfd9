"""A job whose ranks can be lost, and can join it again while it runs."""

import torch
import torch.distributed as dist

from loftnn.comm.job import Job, Subgroup
from loftnn.configuration import ProcessConfiguration, Recovery
from loftnn.net.rendezvous import StoreRendezvous
from loftnn.recovery.membership import Invited, Membership


class RecoverableJob(Job):
    """A job with a membership. A rank that finds it under way is `rejoining`, and starts alone."""

    recovers = True

    def abort(self, error: BaseException) -> None:
        """Ctrl-C on one rank ends the job. After any other error the rest go on without it."""
        if isinstance(error, KeyboardInterrupt):
            self.membership.end_job(f"Rank {self.process.rank} was interrupted (Ctrl-C).")
        super().abort(error)

    def leave(self) -> None:
        self.transport.close()
        self.membership.close()
        super().leave()

    def _join(self, subgroup: Subgroup | None) -> None:
        self.membership = Membership(self.process, self.identity)
        try:
            super()._join(subgroup)
            self.membership.begin(self.transport.peers, self.transport.hosts)
        except Invited:
            rank, self.rejoining = self.process.rank, True
            self.host = self.membership.hosts[rank]
            self.connect(StoreRendezvous(dist.HashStore(), 0, [rank], self.process.timeout))
        except BaseException:
            self.membership.close()
            raise

    def _check_wait(self) -> None:
        self.membership.check_invitation()


def join(process: ProcessConfiguration, device: torch.device, recovery: Recovery | None) -> Job:
    """Joins the launcher's job, as one that outlives losses if `recovery` asks for that."""
    return (RecoverableJob if recovery and process.world_size > 1 else Job)(process, device)
