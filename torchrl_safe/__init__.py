"""Masking for TorchRL: what sits at a masked position changes no output, metric or gradient."""

from . import _format1  # noqa: F401 - lets older pickles load
from .data import own_turns
from .distributions import MaskedCategorical, MaskedMultiCategorical, MaskedOneHotCategorical
from .functional import (
    aggregate,
    approx_kl,
    group_advantages,
    masked_mean,
    masked_normalize,
    masked_sum,
    masked_var,
    token_gae,
    token_log_probs,
    token_log_probs_from_hidden,
)
from .modules import EGreedyModule
from .objectives import (
    GAE,
    A2CLoss,
    ClipPPOLoss,
    DiscreteSACLoss,
    DQNLoss,
    IPPOLoss,
    KLPENPPOLoss,
    MAPPOLoss,
    MultiAgentGAE,
    PPOLoss,
    QMixerLoss,
    TD0Estimator,
    TD1Estimator,
    TDLambdaEstimator,
    TokenPPOLoss,
)

__version__ = "0.2.0"

__all__ = [
    "GAE",
    "A2CLoss",
    "ClipPPOLoss",
    "DQNLoss",
    "DiscreteSACLoss",
    "EGreedyModule",
    "IPPOLoss",
    "KLPENPPOLoss",
    "MAPPOLoss",
    "MaskedCategorical",
    "MaskedMultiCategorical",
    "MaskedOneHotCategorical",
    "MultiAgentGAE",
    "PPOLoss",
    "QMixerLoss",
    "TD0Estimator",
    "TD1Estimator",
    "TDLambdaEstimator",
    "TokenPPOLoss",
    "aggregate",
    "approx_kl",
    "group_advantages",
    "masked_mean",
    "masked_normalize",
    "masked_sum",
    "masked_var",
    "own_turns",
    "token_gae",
    "token_log_probs",
    "token_log_probs_from_hidden",
]
