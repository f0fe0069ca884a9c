"""Optimize a source so that its influence persists."""
