"""Batched environments that write their masks right. Each imports its library when it is built."""

from ._gym import GymBatch
from ._jaxmarl import JaxMARLBatch
from ._pettingzoo import PettingZooBatch

__all__ = ["GymBatch", "JaxMARLBatch", "PettingZooBatch"]
