"""What a release stored: how each object is built, its batch, and how it is used."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Categorical
from torchrl.envs import (
    Compose,
    ExplorationType,
    InitTracker,
    PendulumEnv,
    TransformedEnv,
    set_exploration_type,
)

import torchrl_safe as safe
from builders import continuous, on_policy, recurrent, teams
from builders.batches import action_mask, q_batch
from builders.networks import mlp
from builders.q_learning import build_dqn, build_qmix, build_sac
from conformance.rows import ROWS, critic
from stored.own_loss import OwnLoss, OwnMeans
from support import ACTIONS, FEATURES, MASK, SameNoise, padded, results, stock
from torchrl_safe import testing


class Case(NamedTuple):
    build: Callable  # ()
    data: Callable  # ()
    use: Callable  # (object, data), which gives a dict of tensors


def with_gaps(make, shape=(8,), key=MASK):
    return lambda: make(shape).set(key, (torch.arange(8) % 3 < 2).view(shape))


def trains(loss, data):
    with SameNoise():
        return {key: x for key, x in results(loss, data).items() if torch.is_tensor(x)}


def writes(*keys):
    def use(module, data):
        out = module(data.clone())
        return {str(key): out[key] for key in keys}

    return use


estimates = writes("advantage", "value_target")
CASES = {}

# Each loss and estimator as its row of the conformance table builds it.
for name, row in ROWS.items():
    use = estimates if issubclass(getattr(safe, name), stock.ValueEstimatorBase) else trains
    CASES[name] = Case(partial(row.build, safe), with_gaps(row.data), use)


def with_estimator(name, estimator, **options):
    loss = on_policy.build(safe, name, **options)
    loss.make_value_estimator(stock.ValueEstimators[estimator], gamma=0.8)
    return loss


def teams_gae():
    options = {"cooperative": True, "loss_mask_key": teams.ALIVE, "agent_keys": ["agents"]}
    gae = safe.GAE(gamma=0.9, lmbda=0.7, value_network=None, fill="copy", **options)
    keys = {key: ("agents", key) for key in ("reward", "done", "terminated")}
    gae.set_keys(value=("agents", "state_value"), **keys)
    return gae


def valued_team():
    data = teams.transitions("DQNLoss")
    for step in (data, data["next"]):
        step["agents", "state_value"] = torch.randn(2, 4, 3, 1)
    return data


def with_options(build, data, *args, **options):
    return Case(partial(build, *args, **options), data, trains)


steps, named = (with_gaps(ROWS["PPOLoss"].data, (2, 4), key) for key in (MASK, "valid"))
flat_named = with_gaps(continuous.transitions, key="valid")
clipped = {"clip_epsilon": (0.1, 0.3), "normalize_advantage": True, "separate_losses": True}
tokens = {"objective": "gspo", "aggregation": "sequence_mean", "clip_epsilon": (0.1, 0.3)}
CASES |= {
    "PPO, named": with_options(
        with_estimator, named, "ClipPPOLoss", "TDLambda", loss_mask_key="valid", **clipped
    ),
    "PPO, unmasked": with_options(with_estimator, steps, "PPOLoss", "TD1", loss_mask_key=None),
    "PPO, skipping": with_options(with_estimator, steps, "KLPENPPOLoss", "TD0", fill="skip"),
    "A2C, V-trace": with_options(with_estimator, steps, "A2CLoss", "VTrace", fill="copy"),
    "DQN, double": with_options(
        build_dqn, with_gaps(q_batch), safe, double_dqn=True, fill="copy", reduction="sum"
    ),
    "QMIX, VDN": with_options(
        build_qmix, with_gaps(ROWS["QMixerLoss"].data), safe, "vdn", double_dqn=True
    ),
    "SAC, legal entropy": with_options(build_sac, with_gaps(q_batch), safe, target_entropy="auto"),
    "DDPG, static": with_options(
        continuous.build, flat_named, safe, "DDPGLoss", fill="zeros", loss_mask_key="valid"
    ),
    "tokens, GSPO": with_options(
        ROWS["TokenPPOLoss"].build, CASES["TokenPPOLoss"].data, safe, **tokens
    ),
    "own": with_options(OwnLoss, flat_named, "agents", loss_mask_key="valid"),
    "own, static": with_options(OwnMeans, with_gaps(continuous.transitions, (2, 4)), fill="zeros"),
    "cooperative GAE": Case(teams_gae, valued_team, estimates),
    "GAE, skipping": Case(
        lambda: safe.GAE(gamma=0.9, lmbda=0.8, value_network=critic(), fill="skip", time_dim=1),
        steps,
        estimates,
    ),
    "recurrent DQN": Case(
        lambda: recurrent.build("DQN", recurrent.memory(safe), unroll_targets=True),
        lambda: padded(recurrent.episodes(recurrent.memory(), "DQN"), torch.arange(18) < 16),
        trains,
    ),
}
for name in ("ClipPPOLoss", "DQNLoss", "DiscreteSACLoss", "DDPGLoss"):
    CASES[f"cooperative {name}"] = with_options(
        teams.build_cooperative, partial(teams.transitions, name), name, agent_keys=["agents"]
    )


def q_values():
    values = {
        "action_value": torch.randn(8, ACTIONS),
        "logits": torch.randn(8, 3, ACTIONS).log_softmax(-2),
    }
    return q_batch().update(values)


def atoms():
    return nn.Sequential(mlp(3 * ACTIONS), nn.Unflatten(-1, (3, ACTIONS)))


def explores(module, data):
    """Any legal action may be drawn."""
    module.step(3)
    with set_exploration_type(ExplorationType.RANDOM):
        action = module(data.clone())["action"]
    return {"eps": module.eps.clone(), "legal": data["action_mask"].gather(-1, action[:, None])}


def sequences():
    return TensorDict(x=torch.randn(2, 4, 3), is_init=torch.rand(2, 4, 1) < 0.3, batch_size=[2, 4])


def remembers(module, data):
    with stock.set_recurrent_mode(True):
        return writes(*module.out_keys)(module, data)


def primer():
    return recurrent.build_module(safe, "LSTMModule", num_layers=2).make_tensordict_primer()


def primed(transform):
    return TransformedEnv(PendulumEnv(), Compose(InitTracker(), transform))


def has_states(env, _):
    out, keys = env.rollout(2), ("recurrent_state_h", "recurrent_state_c")
    return {key: torch.stack([out[key], out["next", key]]) for key in keys}


def unfinished():
    data = q_batch((2, 4))
    data["next", "done"][:, -2:] = data["next", "terminated"][:, -2:] = False
    return data.set("valid", torch.arange(8).view(2, 4) != 1)


def sums(out):
    keys = ("observation", ("next", "observation"), ("next", "reward"), "steps_to_next_obs")
    return {str(key): out[key] for key in keys}


def normalises(norm, data):
    return {"out": norm(data["observation"], data[MASK]), "count": norm.count.clone()}


legal = {"action_space": "categorical", "action_mask_key": "action_mask"}
support, acts = torch.arange(3.0), writes("action")
CASES |= {
    "QValueModule": Case(partial(safe.QValueModule, **legal), q_values, acts),
    "QValueActor": Case(lambda: safe.QValueActor(mlp(ACTIONS), **legal), q_batch, acts),
    "DistributionalQValueModule": Case(
        partial(
            safe.DistributionalQValueModule, support=support, action_value_key="logits", **legal
        ),
        q_values,
        acts,
    ),
    "DistributionalQValueActor": Case(
        lambda: safe.DistributionalQValueActor(atoms(), support, **legal), q_batch, acts
    ),
    "EGreedyModule": Case(
        partial(
            safe.EGreedyModule, Categorical(ACTIONS), 0.9, 0.2, 10, action_mask_key="action_mask"
        ),
        q_batch,
        explores,
    ),
    "primer": Case(primer, TensorDict, lambda x, data: has_states(primed(x.clone()), data)),
    "primed environment": Case(lambda: primed(primer()), TensorDict, has_states),
    "MultiStep": Case(
        partial(safe.MultiStep, 0.9, 3, mask_key="valid"),
        unfinished,
        lambda module, data: sums(module(data.clone())),
    ),
    "MultiStepTransform": Case(
        partial(safe.MultiStepTransform, 2, 0.9, mask_key="valid"),
        unfinished,
        lambda transform, data: sums(transform.inv(data.clone())),
    ),
    "MaskedRunningNorm": Case(
        partial(safe.MaskedRunningNorm, FEATURES, eps=0.01), with_gaps(q_batch), normalises
    ),
}
for name in ("GRUModule", "LSTMModule"):
    CASES[name] = Case(
        partial(recurrent.build_module, safe, name, num_layers=2), sequences, remembers
    )


def scores(dist, _):
    return {"mode": dist.mode, "log_prob": dist.log_prob(dist.mode)}


def over_actions(kind, **options):
    def build():
        return kind(logits=torch.randn(3, 5), mask=action_mask(3, 5), **options)

    return Case(build, TensorDict, scores)


def switched():
    normal = {"loc": torch.randn(3, 2), "scale": torch.rand(3, 2)}
    return safe.MaskedDistribution(torch.distributions.Normal, mask=torch.arange(3) > 0, **normal)


def listed():
    return safe.MaskedCategorical(torch.randn(2, 5), indices=torch.tensor([[0, 3], [4, 1]]))


CASES |= {
    "MaskedCategorical": over_actions(safe.MaskedCategorical, temperature=0.5, floor=-30.0),
    "MaskedOneHotCategorical": over_actions(safe.MaskedOneHotCategorical),
    "MaskedMultiCategorical": over_actions(
        safe.MaskedMultiCategorical, nvec=(2, 3), uses=torch.tensor([[True, True], [True, False]])
    ),
    "MaskedSubset": over_actions(safe.MaskedSubset, k=2),
    "MaskedDistribution": Case(switched, TensorDict, scores),
    "listed actions": Case(listed, TensorDict, scores),
}


def report():
    data = with_gaps(q_batch, (2, 4))()
    return testing.check_masks(data.set("action_mask", ~data["action_mask"]))


def reads_as_text(found, _):
    return {"text": torch.tensor(list(str(found).encode()), dtype=torch.uint8)}


def has_findings(found, _):
    assert all(each.message.split()[0] in str(found) for each in found.findings)
    return {each.message: torch.tensor(each.is_certain) for each in found.findings}


CASES |= {
    "Leak": Case(partial(testing.Leak, "observation", 1e30, "loss"), TensorDict, reads_as_text),
    "MaskReport": Case(report, TensorDict, has_findings),
}
