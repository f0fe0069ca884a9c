"""Compare a loaded model with transformers' implementation of its checkpoint."""
