"""Schedules, their price, and the search for a plan. Numbers only: no model, no network."""
