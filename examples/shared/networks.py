"""Small networks for the examples."""

from typing import Any

from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Categorical
from torchrl.envs import EnvBase, ExplorationType
from torchrl.modules import MLP, ProbabilisticActor


def network(env: EnvBase, outputs: int, hidden: tuple[int, ...], activation: type) -> nn.Module:
    """An MLP. A discrete state is embedded first, and without hidden layers that is a table."""
    spec = env.observation_spec["observation"]
    if not isinstance(spec, Categorical):
        return MLP(spec.shape[-1], outputs, num_cells=hidden, activation_class=activation)
    if not hidden:
        table = nn.Embedding(spec.n, outputs)
        nn.init.zeros_(table.weight)
        return table
    head = MLP(hidden[0], outputs, num_cells=hidden[1:], activation_class=activation)
    return nn.Sequential(nn.Embedding(spec.n, hidden[0]), activation(), head)


def masked_actor(
    net: nn.Module, distribution: type, *group: str, **options: Any
) -> ProbabilisticActor:
    """A policy from "observation" and "action_mask" to "action", all under `group` if given."""
    return ProbabilisticActor(
        TensorDictModule(net, [(*group, "observation")], [(*group, "logits")]),
        in_keys={"logits": (*group, "logits"), "mask": (*group, "action_mask")},
        out_keys=[(*group, "action")],
        distribution_class=distribution,
        distribution_kwargs=options,
        default_interaction_type=ExplorationType.RANDOM,
        return_log_prob=True,
    )
