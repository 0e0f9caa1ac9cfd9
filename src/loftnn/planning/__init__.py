"""Schedules, their predicted cost, and the search for a plan. It uses no model and no network."""
