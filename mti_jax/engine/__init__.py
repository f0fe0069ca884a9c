"""The decoding loop, and the calls built on it."""
