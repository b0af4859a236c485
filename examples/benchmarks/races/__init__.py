"""The sections of speed.py, and how they are timed."""
