"""Choosing actions from Q-values, exploration, and memory."""

from ._epsilon_greedy import EGreedyModule
from ._q_values import (
    DistributionalQValueActor,
    DistributionalQValueModule,
    QValueActor,
    QValueModule,
)
from ._recurrent import GRUModule, LSTMModule
from ._running_norm import MaskedRunningNorm

__all__ = [
    "DistributionalQValueActor",
    "DistributionalQValueModule",
    "EGreedyModule",
    "GRUModule",
    "LSTMModule",
    "MaskedRunningNorm",
    "QValueActor",
    "QValueModule",
]
