"""Torch's store. A job without a token finds its first rank there, and starts the default group."""

import contextlib
import json
import socket
from collections.abc import Iterable

import torch.distributed as dist

from loftnn.comm.addresses import has_agent_store, master_address
from loftnn.configuration import ProcessConfiguration
from loftnn.errors import InputError
from loftnn.host import is_loopback
from loftnn.net.dialling import VERSION
from loftnn.net.reactor import Address, speaks_zeromq

_GREETING_SECONDS = 0.03

# A store outlives a wrapper: a rank that starts the next wrapper early would otherwise reach the
# store that its host is about to close.
_stores: dict[tuple[Address, bool], dist.Store] = {}


def job_store(process: ProcessConfiguration) -> dist.Store | None:
    """The default process group's store, or the one at MASTER_ADDR. None if it is out of reach."""
    if process.world_size == 1:
        return dist.HashStore()
    if dist.is_initialized():
        if (dist.get_rank(), dist.get_world_size()) != (process.rank, process.world_size):
            raise InputError(
                f"This process is rank {dist.get_rank()} of {dist.get_world_size()} in torch's "
                f"default process group, but rank {process.rank} of {process.world_size} in the "
                "process configuration. Make them agree."
            )
        return dist.distributed_c10d._get_default_store()  # torch 2.8 has no public way
    key = master_address(process.world_size), process.rank == 0 and not has_agent_store()
    if key not in _stores:
        if (store := (_host if key[1] else _reach)(key[0], process)) is None:
            return None
        _stores[key] = dist.PrefixStore("0", store)  # where the first release leaves its keys
    return _stores[key]


def publish_address(process: ProcessConfiguration, address: Address) -> bool:
    """Leaves this rank's address in the store. Tells whether that was in reach."""
    if (store := job_store(process)) is not None:
        store.set(f"loftnn/address/{process.rank}", json.dumps(address))
    return store is not None


def look_up(process: ProcessConfiguration, rank: int, awaited: Iterable[int]) -> Address | None:
    """The address that `rank` has left. It raises if one of `awaited` runs an earlier version."""
    try:
        if (store := job_store(process)) is None:
            return None
        for other in (other for other in awaited if store.check([f"loftnn/meetings/{other}"])):
            raise InputError(
                f"Rank {process.rank} runs LoftNN {VERSION}, and rank {other} runs 0.1.0 "
                "(protocol 2 or earlier). Install one version on all."
            )
        key = f"loftnn/address/{rank}"
        return tuple(json.loads(store.get(key))) if store.check([key]) else None  # type: ignore[return-value]
    except dist.DistError:  # its host has ended, and may start again
        _stores.clear()
        return None


def _reach(address: Address, process: ProcessConfiguration) -> dist.Store | None:
    with contextlib.suppress(OSError, dist.DistError):
        # Torch's own retries back off for seconds, and fill the screen.
        with socket.create_connection(address, min(5, process.timeout.total_seconds())) as plain:
            plain.settimeout(_GREETING_SECONDS)
            with contextlib.suppress(TimeoutError):
                if speaks_zeromq(plain):
                    raise InputError(
                        f"Rank 0 has a token, and rank {process.rank} has none. Set the same "
                        "LOFTNN_TOKEN on every rank."
                    )
        return dist.TCPStore(*address, timeout=process.timeout, wait_for_workers=False)
    return None


def _host(address: Address, process: ProcessConfiguration) -> dist.Store:
    try:
        # Left to itself the store listens on every address, which a local job has no need of.
        local = None
        if is_loopback(address[0]):
            family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
            local = socket.create_server(address, family=family, backlog=1024).detach()
        return dist.TCPStore(
            *address,
            is_master=True,
            timeout=process.timeout,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=local,
        )
    except (OSError, dist.DistError) as error:
        raise InputError(
            f"Rank 0 cannot listen at {address[0]}:{address[1]} ({error}). MASTER_ADDR must name "
            "rank 0's machine, and MASTER_PORT a free port."
        ) from None
