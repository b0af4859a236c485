"""Masking for TorchRL: what sits at a masked position changes no output, metric or gradient."""

from .distributions import MaskedCategorical, MaskedOneHotCategorical
from .functional import (
    aggregate,
    approx_kl,
    group_advantages,
    masked_mean,
    masked_normalize,
    masked_sum,
    masked_var,
    token_log_probs,
    token_log_probs_from_hidden,
)
from .objectives import (
    GAE,
    ClipPPOLoss,
    DiscreteSACLoss,
    IPPOLoss,
    KLPENPPOLoss,
    MAPPOLoss,
    MultiAgentGAE,
    PPOLoss,
    TokenPPOLoss,
)

__all__ = [
    "GAE",
    "ClipPPOLoss",
    "DiscreteSACLoss",
    "IPPOLoss",
    "KLPENPPOLoss",
    "MAPPOLoss",
    "MaskedCategorical",
    "MaskedOneHotCategorical",
    "MultiAgentGAE",
    "PPOLoss",
    "TokenPPOLoss",
    "aggregate",
    "approx_kl",
    "group_advantages",
    "masked_mean",
    "masked_normalize",
    "masked_sum",
    "masked_var",
    "token_log_probs",
    "token_log_probs_from_hidden",
]
