"""Batched games against a `SerialEnv` of TorchRL's wrapper, and against the bare games."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase, GymWrapper, PettingZooWrapper, SerialEnv

from races.race import Race, Settings, installed
from torchrl_safe.envs import GymBatch, PettingZooBatch

COPIES, STEPS = 32, 24


def collect(env: EnvBase, act: Callable, read: Callable) -> torch.Tensor:
    """What each step shows, as a collector takes it: with a reset wherever an episode ends."""
    state, seen = env.reset(), []
    for time in range(STEPS):
        step, state = env.step_and_maybe_reset(act(state, time))
        seen.append(read(step))
    return torch.stack(seen).float()


def connect_four(make: Callable) -> Race:
    """Random moves, the same for all entries. The bare games show the board to the mover alone."""
    tastes = torch.rand(STEPS, COPIES, 7, device="cpu") + 1
    group = {"player": ["player_0", "player_1"]}

    def act(state: Any, time: int) -> Any:
        legal = state["player", "action_mask"]
        return state.set(("player", "action"), (legal * tastes[time, :, None]).argmax(-1))

    def bare(games: list, tastes: np.ndarray) -> None:
        for game in games:
            game.reset()
        for time in range(STEPS):
            for game, taste in zip(games, tastes[time], strict=True):
                seen, _, terminated, *_ = game.last()
                if terminated:
                    game.reset()
                    seen = game.last()[0]
                game.step(int((seen["action_mask"] * taste).argmax()))

    ours = PettingZooBatch(make, COPIES)
    theirs = SerialEnv(COPIES, lambda: PettingZooWrapper(make(), use_mask=True, group_map=group))
    boards = ("player", "observation")
    entries = {
        "ours": partial(collect, ours, act, lambda step: step[boards]),
        "TorchRL": partial(collect, theirs, act, lambda step: step[boards]["observation"]),
    }
    limit = partial(bare, [make() for _ in range(COPIES)], tastes.numpy())
    return Race(f"Connect Four, {COPIES}×{STEPS} steps", entries, {"the bare games": limit})


def frozen_lake(make: Callable) -> Race:
    """A game that costs next to nothing, so the row shows the wrappers' own time."""
    moves = torch.randint(4, (STEPS, COPIES), device="cpu")

    def walk(env: EnvBase) -> torch.Tensor:
        return collect(
            env, lambda x, time: x.set("action", moves[time]), lambda x: x["observation"]
        )

    theirs = SerialEnv(COPIES, lambda: GymWrapper(make(), categorical_action_encoding=True))
    entries = {"ours": partial(walk, GymBatch(make, COPIES)), "TorchRL": partial(walk, theirs)}
    return Race(f"Frozen Lake, {COPIES}×{STEPS} steps", entries)


def environment_races(settings: Settings) -> Iterator[Race]:
    """On the CPU, where the games run."""
    if settings.compile:
        return
    warnings.filterwarnings("ignore", "PettingZoo in TorchRL is tested")
    if game := installed("PettingZoo", "pettingzoo.classic.connect_four.connect_four"):
        yield connect_four(game.raw_env)
    if gymnasium := installed("Gymnasium", "gymnasium"):
        yield frozen_lake(partial(gymnasium.make, "FrozenLake-v1", is_slippery=False))
