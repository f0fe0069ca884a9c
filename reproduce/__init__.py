"""Run the built-in experiments, and write their tables into the docs. This package isn't in the wheel."""
