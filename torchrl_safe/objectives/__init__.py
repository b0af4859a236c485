"""Loss modules and advantage estimators on tensordicts."""

from ._estimators import GAE, MultiAgentGAE
from ._ppo import ClipPPOLoss, IPPOLoss, KLPENPPOLoss, MAPPOLoss, PPOLoss
from ._sac import DiscreteSACLoss
from ._token_ppo import TokenPPOLoss

__all__ = [
    "GAE",
    "ClipPPOLoss",
    "DiscreteSACLoss",
    "IPPOLoss",
    "KLPENPPOLoss",
    "MAPPOLoss",
    "MultiAgentGAE",
    "PPOLoss",
    "TokenPPOLoss",
]
