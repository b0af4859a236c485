"""Loss modules on tensordicts."""

from ..masking._calls import unmasked
from ._a2c import A2CLoss
from ._bc import BCLoss
from ._c51 import DistributionalDQNLoss
from ._cql import DiscreteCQLLoss
from ._dqn import DQNLoss
from ._drop_ins import (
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
)
from ._iql import DiscreteIQLLoss
from ._masked import masked
from ._ppo import ClipPPOLoss, IPPOLoss, KLPENPPOLoss, MAPPOLoss, PPOLoss
from ._qmix import QMixerLoss
from ._sac import DiscreteSACLoss
from .llm import TokenPPOLoss

__all__ = [
    "A2CLoss",
    "BCLoss",
    "CQLLoss",
    "ClipPPOLoss",
    "CrossQLoss",
    "DDPGLoss",
    "DQNLoss",
    "DiscreteCQLLoss",
    "DiscreteIQLLoss",
    "DiscreteSACLoss",
    "DistributionalDQNLoss",
    "GAILLoss",
    "IPPOLoss",
    "IQLLoss",
    "KLPENPPOLoss",
    "MAPPOLoss",
    "PPOLoss",
    "QMixerLoss",
    "REDQLoss",
    "RNDLoss",
    "ReinforceLoss",
    "SACLoss",
    "TD3BCLoss",
    "TD3Loss",
    "TQCLoss",
    "TokenPPOLoss",
    "masked",
    "unmasked",
]
