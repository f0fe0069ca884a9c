"""Conversion of texts, messages and images to token ids and input overrides."""
