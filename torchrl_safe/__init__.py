"""Masking for TorchRL: what sits at a masked position changes no output, metric or gradient."""

from typing import TYPE_CHECKING

from . import _format1  # noqa: F401 - lets older pickles load
from .data import own_turns
from .distributions import (
    MaskedCategorical,
    MaskedDistribution,
    MaskedMultiCategorical,
    MaskedOneHotCategorical,
    MaskedSubset,
)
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

if TYPE_CHECKING:
    from .objectives.llm import DAPO, GRPOLoss, SFTLoss
else:
    from .objectives.llm import __getattr__  # noqa: F401 - imports those on first use
from .functional import masked_logsumexp, masked_max, masked_softmax
from .objectives import (
    CQLLoss,
    CrossQLoss,
    DDPGLoss,
    GAILLoss,
    IQLLoss,
    REDQLoss,
    ReinforceLoss,
    RNDLoss,
    SACLoss,
    TD3BCLoss,
    TD3Loss,
    TQCLoss,
    masked,
)

__version__ = "0.2.0"

__all__ = [
    "DAPO",
    "GAE",
    "A2CLoss",
    "CQLLoss",
    "ClipPPOLoss",
    "CrossQLoss",
    "DDPGLoss",
    "DQNLoss",
    "DiscreteSACLoss",
    "EGreedyModule",
    "GAILLoss",
    "GRPOLoss",
    "IPPOLoss",
    "IQLLoss",
    "KLPENPPOLoss",
    "MAPPOLoss",
    "MaskedCategorical",
    "MaskedDistribution",
    "MaskedMultiCategorical",
    "MaskedOneHotCategorical",
    "MaskedSubset",
    "MultiAgentGAE",
    "PPOLoss",
    "QMixerLoss",
    "REDQLoss",
    "RNDLoss",
    "ReinforceLoss",
    "SACLoss",
    "SFTLoss",
    "TD0Estimator",
    "TD1Estimator",
    "TD3BCLoss",
    "TD3Loss",
    "TDLambdaEstimator",
    "TQCLoss",
    "TokenPPOLoss",
    "aggregate",
    "approx_kl",
    "group_advantages",
    "masked",
    "masked_logsumexp",
    "masked_max",
    "masked_mean",
    "masked_normalize",
    "masked_softmax",
    "masked_sum",
    "masked_var",
    "own_turns",
    "token_gae",
    "token_log_probs",
    "token_log_probs_from_hidden",
]
