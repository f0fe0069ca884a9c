"""The sources, triggers and questions of a persistence study."""
