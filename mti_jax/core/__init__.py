"""Pytree dataclasses, addressed random keys, and other utilities without domain logic."""
