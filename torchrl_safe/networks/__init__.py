"""Calling a user's actor, critic or Q-function, and reading what it gives."""
