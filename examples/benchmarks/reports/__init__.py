"""Verdicts, tables and plots, drawn from the result files alone."""
