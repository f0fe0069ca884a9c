"""From pixels to the vectors that stand in for an image's tokens."""
