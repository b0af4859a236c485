"""Choosing actions from Q-values, and exploration."""

from ._epsilon_greedy import EGreedyModule
from ._q_values import (
    DistributionalQValueActor,
    DistributionalQValueModule,
    QValueActor,
    QValueModule,
)

__all__ = [
    "DistributionalQValueActor",
    "DistributionalQValueModule",
    "EGreedyModule",
    "QValueActor",
    "QValueModule",
]
