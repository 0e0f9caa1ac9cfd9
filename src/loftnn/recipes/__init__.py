"""Ready-made models and data for `loftnn train`."""
