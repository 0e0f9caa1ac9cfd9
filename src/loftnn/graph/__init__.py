"""Capturing a model as a graph, and cutting the graph into stages."""
