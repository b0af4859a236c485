"""Tensordicts: lining a mask up with their entries, n-step returns, and a player's own turns."""

from ._multi_step import MultiStep, MultiStepTransform
from ._turns import own_turns

__all__ = ["MultiStep", "MultiStepTransform", "own_turns"]
