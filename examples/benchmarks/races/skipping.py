"""`fill="skip"` against TorchRL, which works on the padding too."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import modules, objectives

import torchrl_safe
from common.workloads import INPUTS, build_actor, build_loss, mlp, record_batch, total
from races.race import Race, Settings, with_gradients
from races.timing import Work

ROWS, WIDTH, ACTION_SIZE = 1024, 256, 6
MASK = ("collector", "mask")
LOSSES_AND_PADDING = [(name, share) for share in (0.0, 0.5) for name in ("SACLoss", "TD3Loss")]
LOSSES_AND_PADDING += [("DiscreteSACLoss", 0.5), ("ClipPPOLoss", 0.5)]


def continuous_loss(name: str, home: Any) -> Any:
    torch.manual_seed(0)
    net = modules.MLP(INPUTS + ACTION_SIZE, 1, num_cells=[WIDTH] * 2, activation_class=nn.ReLU)
    critic = modules.ValueOperator(net, ["observation", "action"])
    if name == "TD3Loss":
        actor = modules.Actor(nn.Sequential(mlp(ACTION_SIZE, WIDTH), nn.Tanh()))
        loss = home.TD3Loss(actor, critic, bounds=(-1.0, 1.0))
    else:
        body = nn.Sequential(mlp(2 * ACTION_SIZE, WIDTH), NormalParamExtractor())
        actor = modules.ProbabilisticActor(
            TensorDictModule(body, ["observation"], ["loc", "scale"]),
            in_keys=["loc", "scale"],
            distribution_class=modules.TanhNormal,
        )
        loss = home.SACLoss(actor, critic, target_entropy=-ACTION_SIZE)
    objectives.SoftUpdate(loss, eps=0.995)
    loss.make_value_estimator(gamma=0.99)
    return loss


def contestants(name: str) -> tuple[Any, Any, TensorDict]:
    """Our loss, TorchRL's, and a batch for both."""
    batch = record_batch(build_actor(torchrl_safe, WIDTH), (ROWS,))
    if name in ("SACLoss", "TD3Loss"):
        batch = batch.select("observation", "next").exclude(("next", "action_mask"))
        batch["action"] = torch.randn(ROWS, ACTION_SIZE).tanh()
        return continuous_loss(name, torchrl_safe), continuous_loss(name, objectives), batch
    ours = build_loss(name, torchrl_safe, WIDTH)
    ours.fill = "skip"
    return ours, build_loss(name, None, WIDTH, **{"neg_inf": -1e9} if "SAC" in name else {}), batch


def step(loss: Any, batch: TensorDict) -> Work:
    parameters = [p for p in loss.parameters() if p.requires_grad]
    return partial(with_gradients, lambda: total(loss(batch.copy())), *parameters)


def skipping_races(settings: Settings) -> Iterator[Race]:
    if settings.compile:
        return  # the number of rows changes from batch to batch
    for name, padding in LOSSES_AND_PADDING:
        ours, theirs, batch = (each.to(settings.device) for each in contestants(name))
        batch[MASK] = torch.randperm(ROWS, device=settings.device) >= padding * ROWS
        found = []
        for loss, rows in ((ours, batch), (theirs, batch[batch[MASK]])):
            torch.manual_seed(0)
            found.append(step(loss, rows)())
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)
        entries = {"ours": step(ours, batch), "TorchRL": step(theirs, batch)}
        title = f"{name}, skipping {padding:.0%} of {ROWS} rows, layers of {WIDTH}"
        yield Race(title, entries, is_random=True)
