"""Who goes on after faults. Every rank that knows the same facts comes to the same answer.

A group needs a majority of the one before, as in dynamic voting (Jajodia and Mutchler, 1990).
A process is known by its life, so a rank that starts again is a new voter.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Facts:
    """They only ever grow, so it does not matter in which order ranks hear them."""

    round: int = 0
    ranks: Mapping[str, int] = field(default_factory=dict)  # of each life that was let in
    dead: frozenset[str] = frozenset()  # known never to train again
    out: frozenset[str] = frozenset()  # left out of a group, and maybe alive
    cut: frozenset[frozenset[str]] = frozenset()  # pairs that do not hear each other
    ending: str = ""  # why the whole job ends

    def __or__(self, other: "Facts") -> "Facts":
        return Facts(
            max(self.round, other.round),
            {**self.ranks, **other.ranks},
            self.dead | other.dead,
            self.out | other.out,
            self.cut | other.cut,
            max(self.ending, other.ending),
        )

    def as_json(self) -> list[Any]:
        pairs = [list(pair) for pair in self.cut]
        return [self.round, dict(self.ranks), list(self.dead), list(self.out), pairs, self.ending]

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> "Facts":
        number, ranks, dead, out, cut, ending = data
        return cls(
            int(number),
            {incarnation: int(rank) for incarnation, rank in dict(ranks).items()},
            frozenset(dead),
            frozenset(out),
            frozenset(map(frozenset, cut)),
            str(ending),
        )

    def candidates(self) -> list[str]:
        return self._by_rank(self.ranks.keys() - self.dead - self.out)

    def hears(self, incarnation: str, other: str) -> bool:
        return frozenset((incarnation, other)) not in self.cut

    def group(self) -> list[str]:
        """The most lives that all hear each other. Among equals, those with the lowest ranks."""
        candidates = self.candidates()
        troubles = {a: sum(not self.hears(a, b) for b in candidates) for a in candidates}
        groups: list[list[str]] = []
        for seed in candidates if any(troubles.values()) else ():
            groups.append(group := [seed])
            for incarnation in sorted(candidates, key=troubles.__getitem__):
                if incarnation != seed and all(self.hears(incarnation, other) for other in group):
                    group.append(incarnation)
        return min(
            map(self._by_rank, groups),
            key=lambda group: (-len(group), [self.ranks[incarnation] for incarnation in group]),
            default=candidates,
        )

    def outvotes(self, group: Collection[str], earlier: Collection[str]) -> bool:
        """Whether `group` is the majority of `earlier`, or the half with its lowest rank."""
        voters = self._by_rank(set(earlier) - self.dead)
        votes = sum(incarnation in group for incarnation in voters)
        return 2 * votes > len(voters) or (2 * votes == len(voters) > 0 and voters[0] in group)

    def _by_rank(self, lives: Collection[str]) -> list[str]:
        return sorted(lives, key=lambda incarnation: (self.ranks[incarnation], incarnation))
