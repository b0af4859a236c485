"""`PettingZooBatch` on published games, against a bare copy that replays its actions.

The games that need more than PettingZoo run under `make test-environments`.
"""

import importlib

import numpy as np
import pytest
import torch
from torchrl.envs import check_env_specs

from torchrl_safe import own_turns
from torchrl_safe.envs import PettingZooBatch


def builder(module, function, needs="pettingzoo", **options):
    def make():
        pytest.importorskip(needs)
        return getattr(importlib.import_module(module), function)(**options)

    return make


ZOMBIES = "pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies"
WALKERS = "pettingzoo.sisl.multiwalker.multiwalker"
PARALLEL = {
    "zombies": builder(ZOMBIES, "parallel_env", spawn_delay=3),
    "walkers": builder(WALKERS, "parallel_env", "Box2D", terminate_on_fall=False),
}
IN_TURNS = {
    "connect four": builder("pettingzoo.classic.connect_four.connect_four", "env"),
    "leduc": builder("pettingzoo.classic.rlcard_envs.leduc_holdem", "env", "rlcard"),
    "pig": builder(
        "shimmy", "OpenSpielCompatibilityV0", "pyspiel", game_name="pig", config={"winscore": 5}
    ),
    "2048": builder("shimmy", "OpenSpielCompatibilityV0", "pyspiel", game_name="2048"),
}


def episode(make):
    """One episode, and a bare game that was reset with the same seed."""
    check_env_specs(PettingZooBatch(make))
    env = PettingZooBatch(make, seed=1)
    bare, reset = make(), env.games[0].reset
    env.games[0].reset = lambda seed: (bare.reset(seed=seed), reset(seed=seed))[1]
    return env, env.rollout(1000)[0], bare


@pytest.mark.parametrize("name", PARALLEL)
def test_a_parallel_game(name):
    env, steps, bare = episode(PARALLEL[name])
    seats = {x: (group, i) for group, xs in env.group_map.items() for i, x in enumerate(xs)}
    for step in steps:
        now, later = (
            {x: side[g][i] for x, (g, i) in seats.items()} for side in (step, step["next"])
        )
        assert {agent for agent in seats if now[agent]["mask"]} == set(bare.agents)
        observations, rewards, died, *_ = bare.step(
            {x: now[x]["action"].numpy() for x in bare.agents}
        )
        for agent, reward in rewards.items():
            assert later[agent]["reward"] == np.float32(reward)
            assert later[agent]["mask"] != died[agent]
            expected = np.float32(observations[agent]) * (not died[agent])
            assert np.array_equal(later[agent]["observation"], expected)
    assert not bare.agents
    assert any(not steps[group, "mask"].all() for group in env.group_map), "nobody died early"


@pytest.mark.parametrize("name", IN_TURNS)
def test_each_seats_turns_are_what_the_game_tells_that_seat(name):
    _, steps, bare = episode(IN_TURNS[name])
    moves = iter(steps["player", "action"][steps["player", "turn"]].tolist())
    told = {agent: [] for agent in bare.possible_agents}
    for agent in bare.agent_iter():
        observation, reward, terminated, truncated, info = bare.last()
        entries = (
            observation if isinstance(observation, dict) else info | {"observation": observation}
        )
        told[agent].append((entries, reward))
        if terminated or truncated:  # Shimmy adds the last rewards again as it removes a player
            for other in set(told) - {agent}:
                told[other].append((None, bare._cumulative_rewards[other]))
            break
        bare.step(next(moves))
    assert next(moves, None) is None

    turns = own_turns(steps, ("player", "turn"), reward_key=("player", "reward"))
    for seat, log in zip(turns.reshape(len(told), -1), told.values(), strict=True):
        seat = seat[seat["collector", "mask"]]
        assert seat["next", "player", "reward"].flatten().tolist() == [x for _, x in log[1:]]
        for key in ("observation", "action_mask"):
            assert np.array_equal(
                seat["player", key].flatten(), np.ravel([x[key] for x, _ in log[:-1]])
            )
    assert turns["next", "player", "reward"].any()


@pytest.mark.parametrize("name", ["zombies", "leduc", "pig"])
def test_a_seed_decides_every_episode(name):
    make = builder(ZOMBIES, "parallel_env", max_cycles=9) if name == "zombies" else IN_TURNS[name]
    first, again, other = (
        PettingZooBatch(make, seed=seed).rollout(30, break_when_any_done=False)
        for seed in (0, 0, 1)
    )
    assert torch.any(first["next", "done"][:, :-1])
    assert (first == again).all() and not (first == other).all()
