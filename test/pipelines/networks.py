"""Tiny networks with fixed weights: as TorchRL's modules, and as plain functions of the log."""

import copy
import functools

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import ProbabilisticActor, QMixer

import torchrl_safe as safe
from pipelines.games import ACTIONS, FEATURES

with torch.random.fork_rng():
    torch.manual_seed(0)
    MEMORIES = {role: nn.GRU(FEATURES, FEATURES) for role in ("actor", "critic")}
    HEADS = {name: nn.Linear(FEATURES, ACTIONS) for name in ("logits", "q", "second_q")}
    HEADS["value"] = nn.Linear(FEATURES, 1)
    MIXER = QMixer((FEATURES,), 4, 3, "cpu")
    for head in HEADS.values():  # so that a wrong state or action mask moves a result by much
        nn.init.normal_(head.weight, std=2)


@functools.cache
@torch.no_grad()
def output(head, observations, is_recurrent):
    """That of a head, after a tuple of an agent's observations."""
    x = torch.tensor(observations)
    if is_recurrent:
        x = MEMORIES["actor" if head == "logits" else "critic"](x)[0]
    return HEADS[head](x[-1]).double().numpy()


@torch.no_grad()
def mixed(values, state):
    """The team's value, from those of the agents that are there."""
    each = torch.tensor([[float(values.get(i, 0))] for i in range(MIXER.n_agents)])
    return MIXER(each, torch.tensor(state)).item()


def sac_with(actor, critics):
    """TorchRL draws an ensemble's weights anew, and 0.11 takes no list of critics."""
    loss = safe.DiscreteSACLoss(actor, critics[0], action_space="categorical", num_actions=ACTIONS)
    for params in (loss.qvalue_network_params, loss.target_qvalue_network_params):
        params.data.update_(TensorDict.from_modules(*critics).data)
    return loss


class Networks:
    """The modules for a source's keys."""

    def __init__(self, source, is_recurrent):
        self.key, self.is_recurrent = source.key, is_recurrent
        self.mask = source.key("action_mask") if source.has_action_masks else None

    def memory(self, role):
        state, observation = self.key(f"{role}_state"), self.key("observation")
        out_keys = [self.key(f"{role}_features"), ("next", state)]
        module = safe.GRUModule(FEATURES, FEATURES, in_keys=[observation, state], out_keys=out_keys)
        module.gru.load_state_dict(MEMORIES[role].state_dict())
        return module

    def head(self, name, out, role="critic"):
        source = self.key(f"{role}_features" if self.is_recurrent else "observation")
        head = TensorDictModule(copy.deepcopy(HEADS[name]), [source], [self.key(out)])
        return TensorDictSequential(self.memory(role), head) if self.is_recurrent else head

    def actor(self):
        in_keys = {"logits": self.key("logits")} | ({"mask": self.mask} if self.mask else {})
        return ProbabilisticActor(
            self.head("logits", "logits", "actor"),
            in_keys=in_keys,
            out_keys=[self.key("action")],
            distribution_class=safe.MaskedCategorical,
            return_log_prob=True,
        )

    def critic(self):
        return self.head("value", "state_value")

    def q_network(self):
        keys = [self.key(name) for name in ("action", "action_value", "chosen_action_value")]
        chooser = safe.QValueModule("categorical", keys[1], self.mask, out_keys=keys)
        return TensorDictSequential(self.head("q", "action_value"), chooser)

    def mixer(self):
        in_keys = [self.key("chosen_action_value"), "state"]
        return TensorDictModule(copy.deepcopy(MIXER), in_keys, ["chosen_action_value"])
