"""Batches and networks that several files of cases share."""

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import modules, objectives
from torchrl.envs import ExplorationType, PettingZooWrapper

import torchrl_safe as safe
from pipelines.games import ACTIONS, FEATURES, Log, Team

MASK = ("collector", "mask")
REFUSED = (ValueError, KeyError, TypeError, RuntimeError)  # the contract says what an error names
OWN_FLAGS = {name: ("agents", name) for name in ("reward", "done", "terminated")}


def seeded(build):
    """So that ours and stock TorchRL's get the same weights."""

    def built(*args, **kwargs):
        torch.manual_seed(1)
        return build(*args, **kwargs)

    return built


def column(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).unsqueeze(-1)


def flags(values):
    return column(values, torch.bool)


def transitions(*shape, is_continuous=False):
    """Random steps, of which none ends an episode."""
    never = torch.zeros(*shape, 1, dtype=torch.bool)
    later = {"reward": torch.randn(*shape, 1), "done": never, "terminated": never.clone()}
    data = {
        "observation": torch.randn(*shape, FEATURES),
        "action": torch.randn(*shape, 2).tanh() if is_continuous else torch.randint(ACTIONS, shape),
        "next": later | {"observation": torch.randn(*shape, FEATURES)},
    }
    return TensorDict(data, shape)


def lengths_mask(*lengths):
    return torch.arange(max(lengths)) < torch.tensor(lengths).unsqueeze(-1)


def wrapped(scripts, **options):
    game = Team(scripts, Log(), has_action_masks=False)
    return PettingZooWrapper(game, use_mask=True, **options)


def at_unit_reward(data, group=()):
    """Rewards of 1 and values of 0, so that a return counts the steps that are left."""
    reward, value = ("next", *group, "reward"), (*group, "state_value")
    data[reward] = torch.ones_like(data[reward])
    data[value] = data["next", value] = torch.zeros_like(data[reward])
    return data


def returns(data, keys=None, **options):
    """The undiscounted returns by our `GAE`, from the values that `data` holds."""
    gae = safe.GAE(gamma=1, lmbda=1, value_network=None, **options)
    if "agents" in data:
        gae.set_keys(value=("agents", "state_value"), **keys or {})
    return gae(data.copy())["value_target"].squeeze(-1)


def linear(outputs, target, group=()):
    return TensorDictModule(
        nn.Linear(FEATURES, outputs), [(*group, "observation")], [(*group, target)]
    )


def actor(module, distribution, in_keys, group=()):
    return modules.ProbabilisticActor(
        module,
        in_keys=in_keys,
        out_keys=[(*group, "action")],
        distribution_class=distribution,
        default_interaction_type=ExplorationType.RANDOM,
        return_log_prob=True,
    )


def discrete_actor(group=()):
    in_keys = {"logits": (*group, "logits")}
    return actor(linear(ACTIONS, "logits", group), torch.distributions.Categorical, in_keys, group)


def continuous_actor(group=()):
    keys = {name: (*group, name) for name in ("loc", "scale")}
    net = nn.Sequential(nn.Linear(FEATURES, 4), NormalParamExtractor())
    module = TensorDictModule(net, [(*group, "observation")], list(keys.values()))
    return actor(module, modules.TanhNormal, keys, group)


def q_critic(group=(), actions=2):
    in_keys = [(*group, "observation"), (*group, "action")]
    net = modules.MLP(FEATURES + actions, 1, num_cells=[4])
    return TensorDictModule(net, in_keys, [(*group, "state_action_value")])


def with_targets(loss, **rates):
    objectives.SoftUpdate(loss, tau=0.1)
    loss.make_value_estimator(**rates)
    return loss


@seeded
def sac(library, group=(), **options):
    loss = library.SACLoss(continuous_actor(group), q_critic(group), target_entropy=-1, **options)
    if group:
        names = ("action", "state_action_value", "reward", "done", "terminated")
        keys = {name: (*group, name) for name in names}
        loss.set_keys(log_prob=(*group, "action_log_prob"), **keys)
    return with_targets(loss, gamma=0.9)


@seeded
def dqn(library, network=None, group=(), **rates):
    """`network` builds what maps the observation to the Q-values."""
    keys = [(*group, name) for name in ("action", "action_value", "chosen_action_value")]
    net = network() if network else nn.Linear(FEATURES, ACTIONS)
    q = modules.SafeSequential(
        TensorDictModule(net, [(*group, "observation")], [keys[1]]),
        modules.QValueModule("categorical", keys[1], out_keys=keys),
    )
    loss = library.DQNLoss(q, action_space="categorical")
    if group:
        loss.set_keys(**dict(zip(("action", "action_value", "value"), keys, strict=True)))
    return with_targets(loss, **rates)


@seeded
def ppo(library, group=(), **options):
    loss = library.ClipPPOLoss(discrete_actor(group), linear(1, "state_value", group), **options)
    if group:
        loss.set_keys(
            action=(*group, "action"),
            sample_log_prob=(*group, "action_log_prob"),
            value=(*group, "state_value"),
            advantage=(*group, "advantage"),
            value_target=(*group, "value_target"),
        )
    return loss


def trained(loss, data):
    """The losses and their gradients."""
    torch.manual_seed(2)
    found = {name: x for name, x in loss(data.copy()).items() if name.startswith("loss")}
    parameters = {name: x for name, x in loss.named_parameters() if x.requires_grad}
    grads = torch.autograd.grad(sum(found.values()), [*parameters.values()], materialize_grads=True)
    return found | dict(zip(parameters, grads, strict=True))


class SameNoise(torch.overrides.TorchFunctionMode):
    """Makes every normal draw 0.2, so that a sample does not depend on the batch's shape."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        is_draw = getattr(func, "__name__", "") in ("normal_", "normal", "randn", "randn_like")
        return out.fill_(0.2) if is_draw else out
