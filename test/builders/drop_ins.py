"""A drop-in or TorchRL's class of that name, with data for it."""

from torchrl.data import Categorical

import torchrl_safe as safe
from builders.batches import batch, team_q_batch
from builders.networks import masked_actor, mlp, reads
from builders.q_learning import build_dqn, build_qmix, build_sac
from support import ACTIONS, VERSION

MULTI_AGENT = ["MAPPOLoss", "IPPOLoss", "MultiAgentGAE"] if VERSION >= 13 else []


def build(library, name):
    """A module, and data for it."""
    data, critic = batch(masked_actor(safe)), reads(mlp(1), "observation", "state_value")
    builders = {"DiscreteSACLoss": build_sac, "DQNLoss": build_dqn, "QMixerLoss": build_qmix}
    if name in builders:
        return builders[name](library), team_q_batch() if name == "QMixerLoss" else data
    if name == "EGreedyModule":
        return library.EGreedyModule(Categorical(ACTIONS), action_mask_key="action_mask"), data
    if name.endswith("Loss"):
        options = {"normalize_advantage_exclude_dims": ()} if name in MULTI_AGENT else {}
        return getattr(library, name)(masked_actor(library), critic, **options), data
    options = {} if name[:3] in ("TD0", "TD1") else {"lmbda": 0.8}
    return getattr(library, name)(gamma=0.9, value_network=critic, **options), data
