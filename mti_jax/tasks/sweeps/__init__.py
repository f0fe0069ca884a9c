"""Run a grid of settings."""
