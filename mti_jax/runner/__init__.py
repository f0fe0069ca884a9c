"""Experiment files, stored results and reports."""
