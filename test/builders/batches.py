"""Random batches of discrete steps, for one agent or a team."""

import copy

import torch
from tensordict import TensorDict
from torch import nn

from support import ACTIONS, FEATURES


def action_mask(*shape, legal=0.6):
    mask = torch.rand(shape) < legal
    return mask.scatter(-1, torch.randint(shape[-1], (*shape[:-1], 1)), True)


def state(shape, legal=0.6):
    mask = action_mask(*shape, ACTIONS, legal=legal)
    return TensorDict({"observation": torch.randn(*shape, FEATURES), "action_mask": mask}, shape)


def outcome(shape):
    terminated = torch.rand(*shape, 1) < 0.2
    done = terminated | (torch.rand(*shape, 1) < 0.1)
    return {"reward": torch.randn(*shape, 1), "terminated": terminated, "done": done}


def estimates(shape):
    return {key: torch.randn(*shape, 1) for key in ("advantage", "value_target", "state_value")}


@torch.no_grad()
def act(actor, data):
    """Fill in the actions of a nearby policy, so that the ratios are not all 1."""
    older = copy.deepcopy(actor)
    for parameter in older.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    return older(data)


def batch(actor, shape=(8,), legal=0.6):
    data = state(shape, legal).update(estimates(shape))
    data["next"] = state(shape, legal).update(outcome(shape))
    return act(actor, data)


def q_batch(shape=(8,), legal=0.6, one_hot=False):
    """Transitions whose actions are legal and random."""
    data = state(shape, legal).set("next", state(shape, legal).update(outcome(shape)))
    action = torch.rand(*shape, ACTIONS).masked_fill(~data["action_mask"], -1).argmax(-1)
    return data.set("action", nn.functional.one_hot(action, ACTIONS) if one_hot else action)


def team_q_batch(shape=(8,), legal=0.6, one_hot=False, agents=3):
    """The global state has as many features as there are agents."""
    each = q_batch((*shape, agents), legal, one_hot)
    later = {"agents": each["next"].exclude("reward", "done", "terminated"), **outcome(shape)}
    data = TensorDict({"agents": each.exclude("next"), "next": later}, shape)
    for step in (data, data["next"]):
        step["state"] = torch.randn(*shape, agents)
    return data
