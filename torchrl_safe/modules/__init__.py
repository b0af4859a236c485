"""Exploration."""

from ._epsilon_greedy import EGreedyModule

__all__ = ["EGreedyModule"]
