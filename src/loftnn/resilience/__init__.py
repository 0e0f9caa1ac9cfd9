"""Losing nothing: checkpoints, snapshots, replays, new plans and sites."""
