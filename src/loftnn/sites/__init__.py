"""Training by sites, which merge their models whenever they are in contact."""
