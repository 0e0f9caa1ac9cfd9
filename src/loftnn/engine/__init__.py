"""A job's commands, its progress, its optimizer, and planning for it."""
