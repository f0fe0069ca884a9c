"""Checkpoint discovery, validation and loading."""
