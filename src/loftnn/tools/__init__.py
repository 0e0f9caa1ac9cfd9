"""Pictures of models, plans and traces. They need the `plot` extra."""
