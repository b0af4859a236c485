"""The `masked` drop-ins on a small continuous task, built alike for ours and for stock TorchRL."""

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

from support import FEATURES, NAN, VERSION, mlp, moved, outcome, padded, reads, sampler, stock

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


def spoiled(data, keep):
    def spoil(x):
        where = ~keep.view(keep.shape + (1,) * (x.ndim - keep.ndim))
        return x.masked_fill(where, NAN if x.is_floating_point() else True)

    return padded(data.apply(spoil), keep)


def cut(data, keep):
    """The rows that count, truncated where the next one does not."""
    ends, done = keep & ~torch.cat([keep[..., 1:], keep[..., :1] & False], -1), data["next", "done"]
    ends = ends.view(ends.shape + (1,) * (done.ndim - ends.ndim))
    return data.copy().set(("next", "done"), done | ends)[keep]


def at(keep, found):
    """The entries that have a value for each row, at those that count; the others must hold 0."""
    for key, x in found.items():
        for dim in () if key.startswith(("grad", "buffer")) else (0, 1):
            if x.shape[dim : dim + keep.ndim] == keep.shape:
                rows = (slice(None),) * dim
                assert not x[(*rows, ~keep)].any(), key
                found[key] = x[(*rows, keep)]
    return found


def trained(found):
    return {key: x for key, x in found.items() if key.startswith(("loss", "grad"))}


class SameNoise(torch.overrides.TorchFunctionMode):
    """Draws that do not depend on the batch's size."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        names = ("normal_", "normal", "uniform_", "randn", "randn_like", "rand")
        return out.fill_(0.2) if getattr(func, "__name__", "") in names else out
