"""Where no `fill` is given, a loss takes one that is exact, or asks."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import objectives

import torchrl_safe as safe
from cases.builders import (
    MASK,
    REFUSED,
    SameNoise,
    actor,
    dqn,
    lengths_mask,
    linear,
    sac,
    trained,
    transitions,
)
from pipelines.games import ACTIONS, FEATURES
from support import assert_same, close, since

KEEP = lengths_mask(4, 2, 3)


class Normalised(nn.Linear):
    def forward(self, x):
        return super().forward(x / x.norm(dim=-1, keepdim=True))


NETWORKS = {
    "batch_norm": lambda: nn.Sequential(nn.BatchNorm1d(FEATURES), nn.Linear(FEATURES, ACTIONS)),
    "untracked_batch_norm": lambda: nn.Sequential(
        nn.BatchNorm1d(FEATURES, track_running_stats=False), nn.Linear(FEATURES, ACTIONS)
    ).eval(),
    "unit_length": lambda: Normalised(FEATURES, ACTIONS),
}


@pytest.mark.parametrize("network", NETWORKS)
def test_dqn_on_a_padded_batch_is_stocks_on_the_valid_rows(network):
    data, keep = transitions(12), KEEP.flatten()
    ours, stock = (dqn(library, NETWORKS[network]) for library in (safe, objectives))
    assert_same(trained(ours, data.copy().set(MASK, keep)), trained(stock, data[keep]), tol=1e-5)


class Causal(nn.Linear):
    def forward(self, x):
        x = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return super().forward(x)


def episodes():
    return transitions(*KEEP.shape, is_continuous=True).exclude("next").set(MASK, KEEP)


@since(13)
def test_behaviour_cloning_attends_within_each_padded_episode():
    data, net = episodes(), Causal(FEATURES, 2)
    loss = safe.BCLoss(TensorDictModule(net, ["observation"], ["action"]), loss_function="l2")
    alone = [row[keep] for row, keep in zip(data, KEEP, strict=True)]
    errors = torch.cat([net(row["observation"]) - row["action"] for row in alone])
    close(loss(data)["loss_bc"], errors.square().mean())


def test_a_masked_function_of_padded_episodes_asks_for_fill():
    net = Causal(FEATURES, 2)
    loss = safe.masked(lambda batch: (net(batch["observation"]) - batch["action"]).square().mean())
    with pytest.raises(REFUSED, match="fill"):
        loss(episodes())


def test_sacs_entropy_is_that_of_the_living():
    each, alive = transitions(*KEEP.shape, is_continuous=True), KEEP
    data = each.exclude("next").set("mask", alive).set("done", ~alive.unsqueeze(-1))
    data = type(data)({"agents": data, "next": {"agents": each["next"]}}, KEEP.shape[:1])
    with SameNoise():
        found = sac(safe, ("agents",), loss_mask_key=("agents", "mask"))(data)["entropy"]
        close(found, sac(objectives)(each[alive])["entropy"], 1e-5)


class Attending(nn.Linear):
    def forward(self, x, keep):
        x = nn.functional.scaled_dot_product_attention(x, x, x, keep.unsqueeze(-2))
        return super().forward(x)


def test_a_network_that_reads_the_mask_is_not_told_that_the_copies_count():
    network = TensorDictModule(Attending(FEATURES, ACTIONS), ["observation", MASK], ["logits"])
    policy = actor(network, torch.distributions.Categorical, ["logits"])
    data = policy(transitions(*KEEP.shape).set(MASK, KEEP)).detach()
    data["advantage"] = data["value_target"] = torch.randn(*KEEP.shape, 1)
    data["observation"][~KEEP] = torch.nan
    out = safe.ClipPPOLoss(policy, linear(1, "state_value"))(data)
    close(out["kl_approx"], 0)
    assert out.isfinite().all()


def test_a_critic_gets_the_masks_of_both_states_as_they_were_stored():
    network = Attending(FEATURES, 1)
    critic = TensorDictModule(network, ["observation", "valid"], ["state_value"])
    data = transitions(*KEEP.shape).set("valid", KEEP).set(("next", "valid"), KEEP)
    out = safe.GAE(gamma=1, lmbda=1, value_network=critic, loss_mask_key="valid")(data.copy())
    for found, state in ((out, data), (out["next"], data["next"])):
        close(found["state_value"][KEEP], network(state["observation"], KEEP)[KEEP])
