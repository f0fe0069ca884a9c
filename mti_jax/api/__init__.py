"""The public calls, which validate their arguments and run the engine."""
