"""The shared plot style, and the charts of results."""
