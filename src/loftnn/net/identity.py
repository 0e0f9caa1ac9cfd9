"""Who a peer is, wherever it can be reached and whichever group it is in."""

import secrets
from typing import NamedTuple


class PeerId(NamedTuple):
    """One process of a job, for as long as it takes part. Identities sort by rank.

    A rank that is started again keeps its `global_rank`, and is told from its earlier processes by
    a new `incarnation`.
    """

    global_rank: int
    incarnation: str

    @classmethod
    def new(cls, global_rank: int) -> "PeerId":
        return cls(global_rank, secrets.token_hex(8))
