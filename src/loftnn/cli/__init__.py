"""The `loftnn` command."""
