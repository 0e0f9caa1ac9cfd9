"""Outliving lost ranks: membership, snapshots, the journal, replays and rejoining."""
