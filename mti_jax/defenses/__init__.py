"""Defenses against cache corruption."""
