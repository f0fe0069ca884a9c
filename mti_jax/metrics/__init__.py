"""Metrics that compare an attacked run with the clean run."""
