"""A job that is divided into sites. Each site's ranks meet on their own, and need no other site."""

import contextlib

import torch

from loftnn.comm.job import Job, Subgroup
from loftnn.configuration import ProcessConfiguration, Sites
from loftnn.errors import InputError
from loftnn.net.identity import PeerId
from loftnn.net.rendezvous import address_towards, fixed_port, is_local, master_address
from loftnn.net.wire import Address
from loftnn.sites.peers import SitePeers, known_hosts
from loftnn.state.store import MemoryBudget


class SiteJob(Job):
    """The job of this rank's `site`. Its lowest rank has `peers`, if there are other sites."""

    def __init__(
        self,
        process: ProcessConfiguration,
        device: torch.device,
        sites: Sites,
        budget: MemoryBudget,
    ) -> None:
        if (count := sum(map(len, sites.ranks))) != process.world_size:
            raise InputError(
                f"The sites have {count} ranks, and the job has {process.world_size}. Put each "
                "rank of the job into one site."
            )
        self.site = next(n for n, ranks in enumerate(sites.ranks) if process.rank in ranks)
        self.sites, self.peers = sites, None
        ranks, identity, address = sites.ranks[self.site], PeerId.new(process.rank), None
        with contextlib.ExitStack() as undo:
            if len(sites.ranks) > 1:
                if process.rank == ranks[0]:
                    self.peers = SitePeers(sites, process, identity, budget)
                    undo.callback(self.peers.close)
                address = self._meeting_place(process, budget)
            super().__init__(process, device, Subgroup(ranks, address), identity)
            undo.pop_all()

    def leave(self) -> None:
        if self.peers:
            self.peers.close()
        super().leave()

    def _meeting_place(self, process: ProcessConfiguration, budget: MemoryBudget) -> Address:
        """Where the site's lowest rank hosts its store."""
        (master, master_port), hosts = master_address(process.world_size), known_hosts(process)
        lowest = self.sites.ranks[self.site][0]
        if process.rank == lowest:
            host = hosts.get(lowest) or address_towards(master)
            if is_local(host) and not is_local(master):
                host = master  # a name that only this machine resolves to loopback
        elif not (host := hosts.get(lowest, "")):
            asking = SitePeers(self.sites, process, PeerId.new(process.rank), budget)
            with contextlib.closing(asking):
                host = asking.host_of(lowest)
        return host, fixed_port(master_port, process.world_size + self.site)
