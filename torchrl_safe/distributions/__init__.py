"""Distributions over the legal actions."""

from torchrl.modules.distributions import HAS_ENTROPY

from . import _kl  # noqa: F401 - registers the divergences with torch
from ._categorical import MaskedCategorical
from ._multi_categorical import MaskedMultiCategorical
from ._one_hot import MaskedOneHotCategorical
from ._subset import MaskedSubset
from ._switched import MaskedDistribution

__all__ = [
    "MaskedCategorical",
    "MaskedDistribution",
    "MaskedMultiCategorical",
    "MaskedOneHotCategorical",
    "MaskedSubset",
]

# TorchRL's A2C looks up the exact class here, and would otherwise call `rsample`.
HAS_ENTROPY.update({MaskedCategorical: True, MaskedMultiCategorical: True})
