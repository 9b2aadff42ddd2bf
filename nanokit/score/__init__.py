"""Metrics of what a model wrote or chose."""
