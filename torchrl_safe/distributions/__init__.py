"""Distributions over the legal actions."""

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
