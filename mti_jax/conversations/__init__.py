"""Conversations that keep one live cache, with operations that hide, compare and recompute its entries."""
