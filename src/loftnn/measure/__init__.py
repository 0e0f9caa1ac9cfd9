"""Measuring the model, the devices and the links."""
