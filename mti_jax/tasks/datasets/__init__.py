"""Load and validate a task's examples."""
