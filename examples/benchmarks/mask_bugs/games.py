"""Published games, and their rollouts under TorchRL's wrappers and under ours."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl import envs
from torchrl.collectors import Collector

from torchrl_safe.envs import GymBatch, JaxMARLBatch, PettingZooBatch

FRAMES, COPIES = 1000, 4
Wrappers = dict[str, Callable[[], envs.EnvBase]]


def pettingzoo(module: str, function: str = "env", **options: Any) -> Wrappers:
    def make() -> Any:
        return getattr(import_module(f"pettingzoo.{module}"), function)(**options)

    def wrapped() -> envs.EnvBase:
        flags = {"use_mask": True, "done_on_any": False, "categorical_actions": True}
        return envs.PettingZooWrapper(make(), **flags)

    return {"TorchRL": wrapped, "ours": partial(PettingZooBatch, make, COPIES)}


def minigrid(name: str, **options: Any) -> Wrappers:
    def make() -> Any:
        view = import_module("minigrid.wrappers").ImgObsWrapper
        return view(import_module("gymnasium").make(f"MiniGrid-{name}", **options))

    def wrapped() -> envs.EnvBase:
        with envs.set_gym_backend("gymnasium"):
            return envs.GymWrapper(make(), categorical_action_encoding=True)

    return {"TorchRL": wrapped, "ours": partial(GymBatch, make, COPIES)}


def vmas(scenario: str) -> Wrappers:
    return {"TorchRL": partial(envs.VmasEnv, scenario, num_envs=COPIES, max_steps=40)}


def jaxmarl(name: str) -> Wrappers:
    return {"ours": partial(JaxMARLBatch, name, COPIES)}


def chess() -> envs.EnvBase:
    game = envs.ChessEnv(include_fen=True, include_hash=True, include_san=False)
    return game.append_transform(envs.StepCounter(80))


KNIGHTS = "butterfly.knights_archers_zombies.knights_archers_zombies"
PONG = "butterfly.cooperative_pong.cooperative_pong"
SMALL_SCREEN = {"render_ratio": 16, "render_mode": "rgb_array"}  # without a mode, it stays black
WALKERS = "sisl.multiwalker.multiwalker"

# The halves were fixed before the checks were written, and those were built on the first alone.
HALVES = {
    "built on": {
        "tic-tac-toe": pettingzoo("classic.tictactoe.tictactoe"),
        "Leduc": pettingzoo("classic.rlcard_envs.leduc_holdem"),
        "Go": pettingzoo("classic.go.go", board_size=5),
        "knights": pettingzoo(KNIGHTS, "parallel_env", max_cycles=60, line_death=True),
        "pursuit": pettingzoo("sisl.pursuit.pursuit", "parallel_env", max_cycles=40, n_pursuers=4),
        "TicTacToeEnv": {"TorchRL": envs.TicTacToeEnv},
        "balance": vmas("balance"),
        "DoorKey": minigrid("DoorKey-5x5-v0", max_steps=40),
        "SMAX 3m": jaxmarl("3m"),
    },
    "held out": {
        "connect four": pettingzoo("classic.connect_four.connect_four"),
        "Texas hold'em": pettingzoo("classic.rlcard_envs.texas_holdem"),
        "pong": pettingzoo(PONG, "parallel_env", max_cycles=60, **SMALL_SCREEN),
        "walkers": pettingzoo(WALKERS, "parallel_env", max_cycles=120, terminate_on_fall=False),
        "ChessEnv": {"TorchRL": chess},
        "navigation": vmas("navigation"),
        "LavaGap": minigrid("LavaGapS5-v0", max_steps=40),
        "SMAX 2s3z": jaxmarl("2s3z"),
        "Hanabi": jaxmarl("hanabi"),
    },
}


IN_TURNS = ("tic-tac-toe", "Leduc", "Go", "connect four", "Texas hold'em", "Hanabi")
COOPERATIVE = ("walkers",)  # each agent gets a copy of one reward, so a sound loss is told so


def play(env: envs.EnvBase, state: TensorDictBase) -> TensorDictBase:
    """Random actions, and legal ones where there is a mask."""
    state = env.rand_action(state)
    for key in env.action_keys:
        group = () if isinstance(key, str) else key[:-1]
        legal = state.get((*group, "action_mask") if group or "mask" not in state else "mask", None)
        if legal is not None:
            state[key] = (torch.rand(legal.shape) + legal).argmax(-1).view_as(state[key])
    return state


def rollout(build: Callable[[], envs.EnvBase], file: Path) -> TensorDictBase:
    """One batch of a collector's, which is kept in `file` for the next run."""
    if not file.exists():
        torch.manual_seed(0)
        env = build()
        env.set_seed(0)
        sizes = {"frames_per_batch": FRAMES, "total_frames": FRAMES}
        batch = next(iter(Collector(env, partial(play, env), trust_policy=True, **sizes)))
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(batch.filter_non_tensor_data(), unfinished := file.with_suffix(".part"))
        unfinished.replace(file)
    return torch.load(file, weights_only=False)
