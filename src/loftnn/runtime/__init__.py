"""Running a batch under a plan: the executor, losses, tied weights, shards and traces."""
