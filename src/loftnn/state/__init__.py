"""Named state: where it is, moving it between ranks, and storing it."""
