"""What users call. Each checks its arguments, and hands the work to the engine."""
