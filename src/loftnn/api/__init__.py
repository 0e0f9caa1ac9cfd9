"""`Trainer` and the three wrappers."""
