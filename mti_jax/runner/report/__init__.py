"""A run's summary and HTML report, which are built from its stored rows alone."""
