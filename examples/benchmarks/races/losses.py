"""The loss modules against TorchRL's."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torchrl import modules
from torchrl.data import Categorical

import torchrl_safe
from common.workloads import (
    ACTIONS,
    build_actor,
    build_loss,
    mlp,
    record_batch,
    record_team_batch,
    total,
)
from races.race import Race, Settings, maybe_compile, with_gradients
from races.timing import Work

WIDTHS = (64, 256)
WITH_A_LIMIT = ("DiscreteSACLoss", "ClipPPOLoss")
LOSSES = (*WITH_A_LIMIT, "A2CLoss", "DQNLoss", "QMixerLoss")


def networks_alone(name: str, width: int, batch: Any) -> Work:
    """The passes through plain networks that the loss cannot do without."""
    is_sac = name == "DiscreteSACLoss"
    sizes = (ACTIONS,) * 3 if is_sac else (ACTIONS, 1)
    nets = torch.nn.ModuleList(mlp(size, width) for size in sizes).to(batch["action"].device)
    now, later = batch["observation"], batch["next", "observation"]
    targets = [nets[0], *copy.deepcopy(nets[1:])] if is_sac else []
    parameters = list(nets.parameters())

    def work() -> Any:
        with torch.no_grad():
            for net in targets:
                net(later)
        return with_gradients(lambda: sum(net(now).sum() for net in nets), *parameters)

    return work


def loss_step(loss: Any, batch: Any) -> torch.Tensor:
    return total(loss(batch))


def loss_races(settings: Settings) -> Iterator[Race]:
    for width in WIDTHS:
        for name in LOSSES:
            # TorchRL's SAC is NaN on a masked batch without a finite neg_inf.
            options = {"neg_inf": -1e9} if name == "DiscreteSACLoss" else {}
            if settings.compile and name in ("ClipPPOLoss", "A2CLoss"):
                options = {"use_cross_entropy": False}  # its default fails to compile
            losses = {
                "ours": build_loss(name, torchrl_safe, width),
                "TorchRL": build_loss(name, None, width, **options),
            }
            actor, is_team = build_actor(torchrl_safe, width), name == "QMixerLoss"
            batch = record_team_batch(actor, 256) if is_team else record_batch(actor, (256,))
            batch = batch.to(settings.device)
            entries = {}
            for who, loss in losses.items():
                parameters = [p for p in loss.to(settings.device).parameters() if p.requires_grad]
                forward = partial(maybe_compile(loss_step, settings, who), loss, batch)
                entries[who] = partial(with_gradients, forward, *parameters)
            title = f"{name}, forward and backward, layers of {width}"
            limits = {}
            if name in WITH_A_LIMIT:
                limits = {"the networks alone": networks_alone(name, width, batch)}
            yield Race(title, entries, limits)
    yield exploration_race(settings)


def explore(module: Any, batch: Any) -> torch.Tensor:
    torch.manual_seed(0)  # both then draw the same actions
    return module(batch.copy())["action"]


def exploration_race(settings: Settings) -> Race:
    batch = record_batch(build_actor(torchrl_safe, 8), (256,)).select("action", "action_mask")
    options = {"eps_init": 0.5, "action_mask_key": "action_mask", "device": settings.device}
    entries = {
        who: partial(
            explore, home.EGreedyModule(Categorical(ACTIONS), **options), batch.to(settings.device)
        )
        for who, home in (("ours", torchrl_safe), ("TorchRL", modules))
    }
    return Race(f"EGreedyModule, 256×{ACTIONS}", entries)
