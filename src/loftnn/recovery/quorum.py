"""Who goes on after faults. Every rank that knows the same facts comes to the same answer.

A group needs a majority of the one before, as in dynamic voting (Jajodia and Mutchler, 1990).
A rank that starts again has a new identity, and so is a new voter.
"""

from collections.abc import Collection
from dataclasses import dataclass

from loftnn.net.identity import PeerId


@dataclass(frozen=True)
class Facts:
    """What is known of a job's peers. Facts only grow, so they may arrive in any order."""

    round: int = 0
    admitted: frozenset[PeerId] = frozenset()
    dead: frozenset[PeerId] = frozenset()  # known never to train again
    out: frozenset[PeerId] = frozenset()  # left out of a group, and maybe alive
    unreachable: frozenset[frozenset[PeerId]] = frozenset()  # pairs that do not hear each other
    ending: str = ""  # why the whole job ends

    def __or__(self, other: "Facts") -> "Facts":
        return Facts(
            max(self.round, other.round),
            self.admitted | other.admitted,
            self.dead | other.dead,
            self.out | other.out,
            self.unreachable | other.unreachable,
            max(self.ending, other.ending),
        )

    def candidates(self) -> list[PeerId]:
        """The peers that may be in the next group, by rank."""
        return sorted(self.admitted - self.dead - self.out)

    def hears(self, peer: PeerId, other: PeerId) -> bool:
        return frozenset((peer, other)) not in self.unreachable

    def group(self) -> list[PeerId]:
        """The most peers that all hear each other. Among equals, those with the lowest ranks."""
        candidates = self.candidates()
        troubles = {a: sum(not self.hears(a, b) for b in candidates) for a in candidates}
        groups: list[list[PeerId]] = []
        for seed in candidates if any(troubles.values()) else ():
            groups.append(group := [seed])
            for peer in sorted(candidates, key=troubles.__getitem__):
                if peer != seed and all(self.hears(peer, other) for other in group):
                    group.append(peer)
        return min(map(sorted, groups), key=lambda group: (-len(group), group), default=candidates)

    def outvotes(self, group: Collection[PeerId], earlier: Collection[PeerId]) -> bool:
        """Whether `group` is the majority of `earlier`, or the half with its lowest rank."""
        voters = sorted(set(earlier) - self.dead)
        votes = sum(peer in group for peer in voters)
        return 2 * votes > len(voters) or (2 * votes == len(voters) > 0 and voters[0] in group)
