"""`JaxMARLBatch` against JaxMARL's own functions. `make test-environments` runs these."""

import numpy as np
import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import check_env_specs

from support import close
from torchrl_safe import own_turns
from torchrl_safe.envs import JaxMARLBatch

jax = pytest.importorskip("jax")
jaxmarl = pytest.importorskip("jaxmarl")
smax = pytest.importorskip("jaxmarl.environments.smax.smax_env")


def stacked(game, entries):
    return np.stack([entries[agent] for agent in game.agents])


def replayed(env, steps, seed):
    """Each step of the first copy's episode, with what the bare game makes of its actions."""
    key, now = jax.random.split(jax.random.split(jax.random.key(seed), env.batch_size[0])[0])
    state = env.game.reset(now)[1]
    for step in steps:
        key, now = jax.random.split(key)
        actions = {
            agent: action
            for group, agents in env.group_map.items()
            for agent, action in zip(agents, step[group, "action"].numpy(), strict=True)
        }
        observations, state, rewards, dones, _ = env.game.step_env(now, state, actions)
        assert step["next", "done"].item() == dones["__all__"]
        yield step["next"], observations, state, rewards


@pytest.fixture(scope="module")
def battles():
    scenario = smax.MAP_NAME_TO_SCENARIO["smacv2_5_units"]
    return JaxMARLBatch(jaxmarl.make("HeuristicEnemySMAX", scenario=scenario, max_steps=12), 16)


def test_a_battle_is_jaxmarls_own(battles):
    battles.set_seed(3)
    steps, game = battles.rollout(20, break_when_any_done=False)[0], battles.game
    steps = steps[: steps["next", "done"].int().argmax() + 1]
    for later, observations, state, rewards in replayed(battles, steps, 3):
        alive, agents = np.array(state.state.unit_alive), later["agents"]
        assert agents["mask"].tolist() == alive[:5].tolist()
        assert np.allclose(agents["observation"], stacked(game, observations), atol=1e-4)
        assert np.array_equal(agents["action_mask"], stacked(game, game.get_avail_actions(state)))
        assert later["reward"].item() == pytest.approx(rewards["ally_0"].item(), abs=1e-6)
        world = np.array(observations["world_state"])
        units = world[:100].reshape(10, 10)
        units[:, 1:3], units[:, 3] = (units[:, 1:3] / 8 - 2) * alive[:, None], units[:, 3].clip(0)
        world[-10:] /= 6
        assert np.allclose(later["state"], world, atol=1e-4)
    assert not steps["agents", "mask"].all(), "nobody died early"


def test_battles_end_where_a_side_is_gone_or_the_time_is_up(battles):
    check_env_specs(battles, seed=0)
    frames = 16 * 60
    (steps,) = Collector(
        battles, None, frames_per_batch=frames, total_frames=frames, init_random_frames=frames
    )
    agents, later = steps["agents"], steps["next"]
    assert agents["action_mask"].gather(-1, agents["action"][..., None]).all()
    dead = agents[~agents["mask"]]
    assert not dead["observation"].any() and (dead["action"] == 4).all()  # SMAX's "stop"
    allies, enemies = (later["state"][..., :100:10] > 0).unflatten(-1, (2, 5)).any(-1).unbind(-1)
    assert later["terminated"][..., 0].equal(~allies | ~enemies)
    assert later["won"][..., 0].equal((allies & ~enemies).float())
    assert later["terminated"].any() and later["truncated"].any()
    assert later["agents", "mask"][later["truncated"][..., 0]].any(-1).all()
    done, ids = later["done"][:, :-1, 0], steps["collector", "traj_ids"]
    assert done.equal(ids[:, 1:] != ids[:, :-1]) and agents["mask"][:, 1:][done].all()
    assert steps["state"][:, 1:][~done].equal(later["state"][:, :-1][~done])
    assert steps["state"].abs().max() < 3  # the map spans -2 to 2, and a unit may start beyond it


def test_a_seed_decides_everything_and_the_dead_choose_nothing(battles):
    def poisoned(state):
        agents = battles.rand_action(state)["agents"]
        agents["action"] = agents["action"].where(agents["mask"], 7)
        return state

    def play(seed, policy=None):
        battles.set_seed(seed)
        return battles.rollout(30, policy, break_when_any_done=False, trust_policy=True)["next"]

    assert (play(0) == play(0, poisoned)).all() and not (play(0) == play(1)).all()


def test_a_step_of_some_copies_leaves_the_others_alone(battles):
    state, moves = battles.step_mdp(battles.rollout(3)[:, -1]), torch.arange(16) < 8
    later = battles.rand_step(state.set("_step", moves))["next"]
    assert (later["state"] != state["state"]).any(-1).equal(moves)
    assert later["reward"][:8].any() and not later["reward"][8:].any()


def test_a_team_that_fights_a_harmless_enemy_wins():
    game = jaxmarl.make("HeuristicEnemySMAX", num_allies=2, num_enemies=1, enemy_shoots=False)

    def attack(state):
        can_shoot = state["agents", "action_mask"][..., 5]
        return state.set(("agents", "action"), torch.where(can_shoot, 5, 1))  # or go east

    steps = JaxMARLBatch(game, seed=0).rollout(100, attack, trust_policy=True)[0]["next"]
    assert steps["won"][:, 0].tolist() == [0] * (len(steps) - 1) + [1]
    assert steps["terminated"][-1] and steps["agents", "mask"].all()
    close(steps["reward"].sum(), 2.0, 1e-5)  # the enemy's health, and the bonus


@pytest.mark.parametrize("name", smax.MAP_NAME_TO_SCENARIO)
def test_every_map_is_built(name):
    scenario, spec = smax.MAP_NAME_TO_SCENARIO[name], JaxMARLBatch(name, 2).observation_spec
    assert spec["agents", "action_mask"].shape == (2, scenario.num_allies, 5 + scenario.num_enemies)
    assert spec["state"].shape == (2, 12 * (scenario.num_allies + scenario.num_enemies))


def test_hanabi_has_turns_though_its_seats_are_shuffled():
    env = JaxMARLBatch(jaxmarl.make("hanabi", num_agents=3, shuffle_player_order=True), 8, seed=0)
    steps = env.rollout(60, break_when_any_done=False)
    check_env_specs(env)
    agents = steps["agents"]
    assert agents["turn"].equal(~agents["action_mask"][..., -1]) and agents["mask"].all()
    assert (agents["turn"].sum(-1) == 1).all() and len(agents["turn"][:, 0].unique(dim=0)) > 1
    assert steps["next", "terminated"].any() and not steps["next", "truncated"].any()
    first = steps[0, : steps["next", "done"][0].int().argmax() + 1]
    for later, observations, _, rewards in replayed(env, first, 0):
        assert np.allclose(later["agents", "observation"], stacked(env.game, observations))
        assert later["reward"].item() == rewards["__all__"]
    turns = own_turns(steps, ("agents", "turn"))
    assert turns.shape == (8, 3, 60)
    assert turns["next", "reward"].any()
    assert turns["next", "reward"].equal(turns["next", "agents", "reward"])


@pytest.mark.parametrize(
    ("name", "options", "groups", "is_team"),
    [
        ("MPE_simple_spread_v3", {"action_type": "Continuous"}, ["agents"], True),
        ("MPE_simple_speaker_listener_v4", {}, ["speaker", "listener"], True),
        ("MPE_simple_tag_v3", {}, ["adversary", "agent"], False),
    ],
)
def test_particles_are_truncated_alive(name, options, groups, is_team):
    env = JaxMARLBatch(jaxmarl.make(name, **options), 2, seed=0)
    steps = env.rollout(99)[0]
    check_env_specs(env)
    assert list(env.group_map) == groups and ("reward" in steps["next"]) == is_team
    for later, observations, _, rewards in replayed(env, steps, 0):
        for group, agents in env.group_map.items():
            assert later[group, "mask"].all() and "action_mask" not in later[group]
            assert np.allclose(
                later[group, "observation"], [observations[x] for x in agents], 1e-3, 1e-4
            )
            assert np.allclose(
                later[group, "reward"][:, 0], [rewards[x] for x in agents], 1e-3, 1e-4
            )
        assert not is_team or np.allclose(later["reward"], np.mean(list(rewards.values())), 1e-3)
    assert steps["next", "truncated"][-1] and not steps["next", "terminated"].any()


def test_what_is_no_game_is_refused():
    with pytest.raises(ValueError, match=r"SMAX's maps \(3m, .*hanabi.*found '9z'"):
        JaxMARLBatch("9z")
    with pytest.raises(TypeError, match="without wrappers"):
        JaxMARLBatch(dict)
