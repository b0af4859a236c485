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
    dqn,
    lengths_mask,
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
