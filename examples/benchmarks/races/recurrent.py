"""The recurrent modules against TorchRL's, and a loss that runs TorchRL's against stock's."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules, objectives

import torchrl_safe
from races.race import Race, Settings, with_gradients
from races.skipping import MASK, step
from races.timing import Work

ROWS, STEPS, FEATURES, EPISODE = 160, 128, 128, 40
HAS_BACKENDS = hasattr(objectives, "BCLoss")  # both came with TorchRL 0.13


def build(home: Any, kind: str, device: str, size: int = FEATURES, **options: Any) -> Any:
    torch.manual_seed(0)
    keys = {"in_key": "observation", "out_key": "features", "default_recurrent_mode": True}
    return getattr(home, f"{kind}Module")(size, size, device=device, **keys, **options)


def episodes(is_init: torch.Tensor, device: str, size: int = FEATURES) -> TensorDict:
    entries = {"observation": torch.randn(*is_init.shape, size), "is_init": is_init.unsqueeze(-1)}
    return TensorDict(entries, is_init.shape).to(device)


def both_passes(module: Any, batch: TensorDict) -> Work:
    def loss() -> torch.Tensor:
        return module(batch.copy())["features"].square().mean()

    return partial(with_gradients, loss, *module.parameters())


def module_race(kind: str, device: str) -> Race:
    batch = episodes(torch.rand(ROWS, STEPS) < 1 / EPISODE, device)
    built = {"ours": build(torchrl_safe, kind, device), "TorchRL": build(modules, kind, device)}
    if HAS_BACKENDS:
        built["TorchRL's scan"] = build(modules, kind, device, recurrent_backend="scan")
    layer = next(built["ours"].children())
    bare = partial(
        with_gradients, lambda: layer(batch["observation"])[0].square().mean(), *layer.parameters()
    )
    entries = {name: both_passes(module, batch) for name, module in built.items()}
    title = f"{kind}Module, {ROWS} rows of {STEPS} steps, episodes of about {EPISODE}"
    return Race(title, entries, {f"a bare nn.{kind}": bare})


def growth_race(device: str) -> Race:
    """TorchRL pads each of the short episodes to the length of the long one."""

    def long_among_short(count: int) -> TensorDict:
        time = torch.arange(count)
        return episodes((time >= count // 4) & (time % 10 == 0), device)

    ours, theirs = (build(home, "GRU", device) for home in (torchrl_safe, modules))
    batch = long_among_short(1000)
    entries = {"ours": both_passes(ours, batch), "TorchRL": both_passes(theirs, batch)}
    limits = {"a tenth of the steps": both_passes(ours, long_among_short(100))}
    return Race("GRUModule, one episode of 250 steps and 75 of 10", entries, limits)


def cloning_race(length: int, device: str) -> Race:
    """Both losses run TorchRL's module, on padded episodes."""
    batch = episodes(torch.arange(length).expand(32, length) == 0, device, 32)
    batch["action"] = torch.randn(32, length, 4)
    batch[MASK] = torch.arange(length) < torch.randint(length // 2, length + 1, (32, 1))
    entries = {}
    for name, home in (("ours", torchrl_safe), ("TorchRL", objectives)):
        trunk = build(modules, "GRU", device, 32)
        head = TensorDictModule(nn.Linear(32, 4, device=device), ["features"], ["action"])
        entries[name] = step(home.BCLoss(TensorDictSequential(trunk, head)), batch)
    return Race(f"BCLoss on TorchRL's GRU, 32 padded rows of {length}", entries)


def recurrent_races(settings: Settings) -> Iterator[Race]:
    if settings.compile:
        return  # the shapes follow the episodes
    for kind in ("GRU", "LSTM"):
        yield module_race(kind, settings.device)
    yield growth_race(settings.device)
    if HAS_BACKENDS:
        for length in (100, 1000):
            yield cloning_race(length, settings.device)
