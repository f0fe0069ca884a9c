"""The `mti` command."""
