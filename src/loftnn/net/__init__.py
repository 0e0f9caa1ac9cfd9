"""Moving bytes between peers. Nothing here knows a step, a plan or a model."""
