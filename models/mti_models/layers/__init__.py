"""The modules that a transformer is composed of."""
