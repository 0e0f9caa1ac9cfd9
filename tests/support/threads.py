"""Ranks as threads of this process, on real sockets."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch

from loftnn.comm.rendezvous import Rendezvous, new_card
from loftnn.comm.transport import Transport
from loftnn.configuration import ProcessConfiguration
from loftnn.net.keys import Keys, job_token
from loftnn.net.node import Node


def new_node(rank, first=None):
    """It has keys if there is a token, and knows where the node `first` listens."""
    known = {0: ("127.0.0.1", first.reactor.port)} if first else {}
    return Node(rank, ("127.0.0.1", 0), job_token() and Keys.of(job_token()), known=known)


def on_threads(count, function, timeout_seconds=30, prepare=lambda nodes: None):
    """What `function(transport)` returned on each rank."""
    nodes = [first := new_node(0), *(new_node(rank, first) for rank in range(1, count))]
    prepare(nodes)

    def rank_main(rank):
        process = ProcessConfiguration(rank, rank, count, timeout=timedelta(seconds=60))
        with contextlib.closing(node := nodes[rank]):
            card = new_card()
            group = Rendezvous(process, node, uses_store=False).meet(range(count), card)
            options = timeout_seconds, torch.device("cpu")
            with contextlib.closing(Transport(node, group, rank, *options)) as transport:
                transport.barrier("connecting")
                return function(transport)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(rank_main, range(count)))
