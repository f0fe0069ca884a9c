"""Tokenized inputs, with the way in which a model is run on them."""
