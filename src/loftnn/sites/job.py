"""A job that is divided into sites. Each site's ranks meet on their own, and need no other site."""

from collections.abc import Sequence

import torch

from loftnn.comm.job import Job
from loftnn.configuration import ProcessConfiguration, Sites
from loftnn.errors import InputError
from loftnn.sites.peers import SitePeers
from loftnn.state.store import MemoryBudget


class SiteJob(Job):
    """The job of this rank's `site`. Its lowest rank has `peers`, if there are other sites.

    If `any_recovers`, all its ranks have, since each may come to be the lowest.
    """

    def __init__(
        self,
        process: ProcessConfiguration,
        device: torch.device,
        sites: Sites,
        budget: MemoryBudget,
        any_recovers: bool,
    ) -> None:
        if (count := sum(map(len, sites.ranks))) != process.world_size:
            raise InputError(
                f"The sites have {count} ranks, and the job has {process.world_size}. Put each "
                "rank of the job into one site."
            )
        self.site = next(n for n, ranks in enumerate(sites.ranks) if process.rank in ranks)
        self.sites, self._budget = sites, budget
        self.purpose = "sites" if sites.ranks[1:] else self.purpose
        self.peers: SitePeers | None = None
        self._any_recovers = any_recovers
        super().__init__(process, device, sites.ranks[self.site])

    def _join(self, ranks: Sequence[int]) -> None:
        if (
            self.rendezvous
            and self.sites.ranks[1:]
            and (self.recovers or self.process.rank == ranks[0])
        ):
            self.peers = SitePeers(self.sites, self.rendezvous, self._budget, self._any_recovers)
            self._undo.callback(self.peers.close)
        super()._join(ranks)
