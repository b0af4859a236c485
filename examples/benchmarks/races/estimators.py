"""GAE against the quicker of TorchRL's two recursions: its loop, and its vectorised form."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.objectives import value

import torchrl_safe
from races.race import Race, Settings, maybe_compile
from races.timing import interleave

ROWS_AND_STEPS = ((64, 1024), (8, 16384), (32, 64), (1, 2048), (4096, 32))


def rollout(shape: tuple[int, int]) -> TensorDict:
    """Values that are given, and episodes of 100 steps on average."""
    values, reward = torch.randn(2, *shape, 1), torch.randn(*shape, 1)
    done = torch.rand(*shape, 1) < 0.01
    ends = {"done": done, "terminated": done & (torch.rand(*shape, 1) < 0.5)}
    later = {"state_value": values[1], "reward": reward, **ends}
    return TensorDict({"state_value": values[0], "next": later}, shape)


def value_target(estimator: Any, data: TensorDict) -> torch.Tensor:
    return estimator(data.copy())["value_target"]


def estimator_races(settings: Settings) -> Iterator[Race]:
    options = {"gamma": 0.99, "lmbda": 0.95, "value_network": None, "device": settings.device}
    for shape in ROWS_AND_STEPS:
        data = rollout(shape).to(settings.device)
        theirs = {
            form: partial(value_target, value.GAE(vectorized=form == "vectorised", **options), data)
            for form in ("loop", "vectorised")
        }
        times = interleave(theirs, 3, settings.device)
        form = min(times, key=lambda name: min(times[name]))
        ours = maybe_compile(value_target, settings, "ours")
        peer = f"TorchRL, {form}"
        entries = {"ours": partial(ours, torchrl_safe.GAE(**options), data), peer: theirs[form]}
        yield Race(f"GAE, {shape[0]}×{shape[1]}", entries, atol=1e-4)
