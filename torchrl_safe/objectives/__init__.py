"""Loss modules and advantage estimators on tensordicts."""

from ._a2c import A2CLoss
from ._dqn import DQNLoss
from ._ppo import ClipPPOLoss, IPPOLoss, KLPENPPOLoss, MAPPOLoss, PPOLoss
from ._qmix import QMixerLoss
from ._sac import DiscreteSACLoss
from .llm import TokenPPOLoss
from .value import GAE, MultiAgentGAE, TD0Estimator, TD1Estimator, TDLambdaEstimator

__all__ = [
    "GAE",
    "A2CLoss",
    "ClipPPOLoss",
    "DQNLoss",
    "DiscreteSACLoss",
    "IPPOLoss",
    "KLPENPPOLoss",
    "MAPPOLoss",
    "MultiAgentGAE",
    "PPOLoss",
    "QMixerLoss",
    "TD0Estimator",
    "TD1Estimator",
    "TDLambdaEstimator",
    "TokenPPOLoss",
]
