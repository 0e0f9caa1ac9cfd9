"""LoftNN inside the trainers that people already use."""
