"""What to corrupt, where, and when."""
