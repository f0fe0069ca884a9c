"""Readers and writers of tables, YAML, images and checkpoints."""
