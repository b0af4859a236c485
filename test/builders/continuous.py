"""The `masked` drop-ins on a small continuous task, built alike for ours and for stock TorchRL."""

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

from builders.batches import outcome
from builders.networks import mlp, moved, reads, sampler
from support import FEATURES, VERSION, stock

SIZE = 2  # of an action
NAMES = ["SACLoss", "CrossQLoss", "REDQLoss", "TD3Loss", "TD3BCLoss", "DDPGLoss", "CQLLoss"]
NAMES += ["IQLLoss", "ReinforceLoss", "GAILLoss"] + (
    ["TQCLoss", "RNDLoss"] if VERSION >= 14 else []
)


class Joined(nn.Sequential):
    def forward(self, observation, action):
        return super().forward(torch.cat([observation, action], -1))


def stochastic_actor(group=()):
    parameters = {name: (*group, name) for name in ("loc", "scale")}
    net = mlp(2 * SIZE).append(NormalParamExtractor())
    module = TensorDictModule(net, [(*group, "observation")], list(parameters.values()))
    return sampler(module, stock.TanhNormal, parameters, out_keys=[(*group, "action")])


def q_critic(outputs=1, group=(), key="state_action_value", last=()):
    net = Joined(*mlp(outputs, FEATURES + SIZE), *last)
    return TensorDictModule(net, [(*group, "observation"), (*group, "action")], [(*group, key)])


def _arguments(name, group):
    plain = reads(mlp(SIZE).append(nn.Tanh()), (*group, "observation"), (*group, "action"))
    value = reads(mlp(1), (*group, "observation"), (*group, "state_value"))
    actor, critic, soft = stochastic_actor(group), q_critic(1, group), {"target_entropy": -1.0}
    return {
        "SACLoss": ([actor, critic], soft),
        "TQCLoss": ([actor, q_critic(5, group)], soft),
        "CrossQLoss": ([actor, critic], soft),
        "REDQLoss": ([actor, critic], soft | {"num_qvalue_nets": 3}),
        "TD3Loss": ([plain, critic], {"bounds": (-1.0, 1.0)}),
        "TD3BCLoss": ([plain, critic], {"bounds": (-1.0, 1.0)}),
        "DDPGLoss": ([plain, critic], {}),
        "CQLLoss": ([actor, critic], soft | {"num_random": 3}),
        "IQLLoss": ([actor, critic, value], {}),
        "ReinforceLoss": ([actor, value], {}),
        "GAILLoss": ([q_critic(key="d_logits", last=[nn.Sigmoid()])], {}),
        "RNDLoss": ([mlp(3), mlp(3)], {}),
    }[name]


def build(library, name, group=(), estimator=None, **options):
    networks, usual = _arguments(name, group)
    loss = getattr(library, name)(*networks, **usual | options)
    if group:
        fields = vars(loss.tensor_keys).keys() - {"priority_weight", "log_prob"}
        usual = {key: getattr(loss.tensor_keys, key) for key in fields}
        loss.set_keys(**{key: (*group, x) for key, x in usual.items() if isinstance(x, str)})
    if any(name.startswith("target_") for name, _ in loss.named_children()) and name != "RNDLoss":
        stock.SoftUpdate(loss, eps=0.5)
        for child, params in loss.named_children():
            if child.startswith("target_"):
                params.apply_(moved)
    if name not in ("GAILLoss", "RNDLoss"):
        loss.make_value_estimator(estimator and stock.ValueEstimators[estimator], gamma=0.9)
    return loss


def transitions(shape=(8,)):
    def step(prefix=""):
        action = torch.randn(*shape, SIZE).tanh()
        return {f"{prefix}observation": torch.randn(*shape, FEATURES), f"{prefix}action": action}

    later = {"observation": torch.randn(*shape, FEATURES), **outcome(shape)}
    return TensorDict(step() | step("collector_") | {"next": later}, shape)
