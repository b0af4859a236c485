"""Rewriting a rollout: as n-step transitions, or as a player's own turns."""

from ._multi_step import MultiStep, MultiStepTransform
from ._turns import own_turns

__all__ = ["MultiStep", "MultiStepTransform", "own_turns"]
