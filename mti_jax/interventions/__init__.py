"""The protocol that attacks, defenses and cache compression implement."""
