"""Chunks that are prefilled separately, moved to new positions, joined and repaired."""
