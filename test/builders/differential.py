"""The loss and the networks that one random case of test_differential.py describes."""

from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.objectives import ValueEstimators

from builders.networks import masked_actor, q_network, reads
from builders.q_learning import build_sac, with_moved_targets
from support import ACTIONS, stock

AGENTS = 3
ALIVE, ENEMIES = ("agents", "alive"), ("enemies", "observation")


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(-2, keepdim=True)


class Facing(nn.Sequential):
    """Every agent sees all of the other team."""

    def forward(self, own, enemies):
        return super().forward(own + enemies.sum(-2, keepdim=True))


LAYERS = {
    "MLP": nn.Tanh,
    "LayerNorm": lambda: nn.LayerNorm(8),
    "Embedding": nn.Tanh,
    "two modules": nn.Tanh,
    "centred": Centred,
    "dropout": lambda: nn.Dropout(0.2),
}


def build(library, case):
    group, name = ("agents",) if case.nested else (), case.name

    def network(size, key):
        first = nn.Embedding(5, 8) if case.network == "Embedding" else nn.Linear(case.features, 8)
        layers = [first, LAYERS[case.network](), nn.Linear(8, size)]
        source, target = (*group, "observation"), (*group, key)
        if case.has_enemies:
            return TensorDictModule(Facing(*layers), [source, ENEMIES], [target])
        if case.network != "two modules":
            return reads(nn.Sequential(*layers), source, target)
        trunk = reads(nn.Sequential(*layers[:2]), source, f"{key}_features")
        return TensorDictSequential(trunk, reads(layers[2], f"{key}_features", target))

    def keys(*names, **renamed):
        return {k: (*group, v) for k, v in (dict(zip(names, names, strict=True)) | renamed).items()}

    ends = keys("reward", "done", "terminated") if case.agents else {}
    space = "one-hot" if case.one_hot else "categorical"
    if name.endswith("GAE"):
        critic = network(1, "state_value")
        module = getattr(library, name)(gamma=0.9, lmbda=0.8, value_network=critic, **case.options)
        module.set_keys(**keys(value="state_value"), **ends if name == "GAE" else {})
        return module
    if name in ("DQNLoss", "QMixerLoss"):
        local = q_network(network(ACTIONS, "action_value"), case.one_hot, group)
        if name == "DQNLoss":
            loss = library.DQNLoss(local, action_space=space, **case.options)
            loss.set_keys(**keys("action", "action_value", value="chosen_action_value"), **ends)
        else:
            mixer = TensorDictModule(
                stock.QMixer((AGENTS,), 4, AGENTS, "cpu"),
                [("agents", "chosen_action_value"), "state"],
                ["chosen_action_value"],
            )
            loss = library.QMixerLoss(local, mixer, action_space=space, **case.options)
        with_moved_targets(loss)
    else:
        maker = stock if case.has_stocks_distribution else library
        actor = masked_actor(maker, case.one_hot, group, network(ACTIONS, "logits"))
        if name == "DiscreteSACLoss":
            critic = network(ACTIONS, "action_value")
            loss = build_sac(library, actor, critic, action_space=space, **case.options)
            loss.set_keys(**keys("action", "action_value"), **ends)
        else:
            loss = getattr(library, name)(actor, network(1, "state_value"), **case.options)
            loss.set_keys(**keys("advantage", "value_target", value="state_value"), **ends)
    loss.make_value_estimator(case.estimator and ValueEstimators[case.estimator], gamma=0.9)
    return loss
