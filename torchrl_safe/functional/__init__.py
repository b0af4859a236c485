"""Tensors in, tensors out. Every masking rule of the library is written here, once."""

from ._actions import masked_logsumexp, masked_max, masked_softmax
from ._advantages import group_advantages
from ._aggregate import aggregate, sequence_mean
from ._kl import approx_kl
from ._statistics import masked_mean, masked_normalize, masked_sum, masked_var
from .tokens import (
    token_divergence_from_hidden,
    token_gae,
    token_log_probs,
    token_log_probs_from_hidden,
)

__all__ = [
    "aggregate",
    "approx_kl",
    "group_advantages",
    "masked_logsumexp",
    "masked_max",
    "masked_mean",
    "masked_normalize",
    "masked_softmax",
    "masked_sum",
    "masked_var",
    "sequence_mean",
    "token_divergence_from_hidden",
    "token_gae",
    "token_log_probs",
    "token_log_probs_from_hidden",
]
