"""A recurrent network needs no option: neither `deactivate_vmap`, a mode nor `unroll_targets`."""

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.nn.functional import smooth_l1_loss

import torchrl_safe as safe
from cases.builders import MASK, discrete_actor, lengths_mask, transitions, with_targets
from pipelines.games import ACTIONS, FEATURES
from pipelines.networks import sac_with
from support import close

KEEP = lengths_mask(4, 2, 3)


def episodes():
    """Padded, without stored states; and each one's observations, the last next one included."""
    data, seen = transitions(*KEEP.shape).set(MASK, KEEP), torch.randn(3, 5, FEATURES)
    data["observation"], data["next", "observation"] = seen[:, :-1], seen[:, 1:]
    data["is_init"] = (torch.arange(4) == 0).expand(3, 4).unsqueeze(-1)
    data["next", "is_init"] = torch.zeros_like(data["is_init"])
    return data, seen


def recurrent(outputs, key, seen):
    """A network, and what a plain GRU with its weights gives now and at the next step."""
    memory = safe.GRUModule(FEATURES, 4, in_key="observation", out_key="features")
    head, plain = nn.Linear(4, outputs), nn.GRU(FEATURES, 4, batch_first=True)
    plain.load_state_dict(memory.gru.state_dict())
    network = TensorDictSequential(memory, TensorDictModule(head, ["features"], [key]))
    out = head(plain(seen)[0]).detach()
    return network, out[:, :-1], out[:, 1:]


def chosen(q, data):
    return q.gather(-1, data["action"].unsqueeze(-1))


def test_gae_runs_a_recurrent_critic_along_time():
    data, seen = episodes()
    critic, value, next_value = recurrent(1, "state_value", seen)
    errors = (data["next", "reward"] + 0.9 * next_value - value).squeeze(-1) * KEEP
    right = [[sum(0.45**k * x for k, x in enumerate(row[t:])) for t in range(4)] for row in errors]
    found = safe.GAE(gamma=0.9, lmbda=0.5, value_network=critic)(data)
    close(found["advantage"].squeeze(-1), right, 1e-5)


def test_discrete_sac_runs_its_recurrent_critics_along_time():
    (data, seen), actor = episodes(), discrete_actor()
    critics, q, next_q = zip(*(recurrent(ACTIONS, "action_value", seen) for _ in "ab"), strict=True)
    log_probs = actor.get_dist(data["next"].copy()).logits
    soft = (log_probs.exp() * (torch.minimum(*next_q) - log_probs)).sum(-1, keepdim=True)
    target = (data["next", "reward"] + 0.9 * soft)[KEEP]
    right = sum(smooth_l1_loss(chosen(each, data)[KEEP], target) for each in q)

    loss = with_targets(sac_with(actor, critics), gamma=0.9)
    close(loss(data)["loss_qvalue"], right, 1e-5)


def test_q_learning_unrolls_its_targets_where_no_state_was_stored():
    data, seen = episodes()
    network, q, next_q = recurrent(ACTIONS, "action_value", seen)
    errors = data["next", "reward"] + 0.9 * next_q.amax(-1, keepdim=True) - chosen(q, data)
    policy = safe.QValueActor(network, action_space="categorical")
    loss = with_targets(safe.DQNLoss(policy, action_space="categorical"), gamma=0.9)
    close(loss(data)["loss"], errors[KEEP].square().mean(), 1e-5)
