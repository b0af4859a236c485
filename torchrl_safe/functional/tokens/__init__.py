"""Log-probs, divergences and advantages of a language model's tokens, and their kernels."""

from ._divergence import token_divergence_from_hidden
from ._gae import token_gae
from ._log_probs import token_log_probs, token_log_probs_from_hidden

__all__ = [
    "token_divergence_from_hidden",
    "token_gae",
    "token_log_probs",
    "token_log_probs_from_hidden",
]
