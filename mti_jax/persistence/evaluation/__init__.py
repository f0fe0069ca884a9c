"""Measure a source's influence in held-out conversations."""
