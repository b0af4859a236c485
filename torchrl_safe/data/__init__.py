"""Tensordicts: lining a mask up with their entries, and a player's own turns."""

from ._turns import own_turns

__all__ = ["own_turns"]
