"""PettingZoo's games as tasks, and what is stored of their evaluations."""

import pytest
import torch

pytest.importorskip("benchmarl")

from benchmarl.environments import task_config_registry
from torchrl.envs import StepCounter, check_env_specs

from benchmarl_plugin.experiments import experiment, ours, theirs, trained, weights
from benchmarl_plugin.games import Lifetimes
from torchrl_safe.benchmarl import HanabiTask, PettingZooBatchTask, SafeExperiment
from torchrl_safe.report import read_runs

EVALUATING = {"evaluation": True, "create_json": True, "evaluation_episodes": 2}
EVALUATING |= {"evaluation_interval": 8, "frames": 8, "build": SafeExperiment}


@pytest.mark.parametrize("algorithm", [ours("mappo"), ours("vdn"), theirs("ippo"), theirs("qmix")])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 3),
        ({"team_reward": "sum"}, 6),
        ({"team_reward": "mean", "options": {"sees_index": True}}, 4),
        ({"options": {"prefixes": "ab"}}, 3),
    ],
    ids=["own rewards", "sum", "mean, on indices", "two groups"],
)
def test_a_game_with_a_death_trains_and_is_scored(algorithm, settings, expected, tmp_path):
    task = PettingZooBatchTask("lifetimes", Lifetimes, 6, **settings)
    run = experiment(algorithm, tmp_path, task, **EVALUATING)
    before = weights(run)
    trained(run)
    assert weights(run).isfinite().all() and (weights(run) != before).any()
    assert run.mean_return == expected
    (result,), _ = read_runs(tmp_path)
    assert result.task == "pettingzoo/lifetimes"
    assert result.evaluations[16]["return"] == [expected] * 2
    assert result.evaluations[16]["episode_length"] == [4, 4]


@pytest.mark.parametrize(
    ("name", "steers", "model"),
    [
        ("masac", False, "gru"),
        ("isac", True, "mlp"),
        ("maddpg", True, "mlp"),
        ("iql", False, "gru"),
    ],
)
def test_a_teams_reward_with_memory_or_continuous_actions(name, steers, model, tmp_path):
    task = PettingZooBatchTask("a", Lifetimes, 6, options={"steers": steers}, team_reward="sum")
    found = []
    for cooperative in (None, True, False):
        run = experiment(ours(name, cooperative=cooperative), tmp_path, task, model, frames=8)
        assert run.continuous_actions == steers
        trained(run)
        found.append(weights(run))
    assert torch.equal(found[0], found[1]) and not torch.equal(found[0], found[2])


class WonAtTheEnd(PettingZooBatchTask):
    def get_env_transforms(self, env):
        return [*super().get_env_transforms(env), StepCounter(step_count_key="won")]


def test_the_win_rate_is_read_where_the_first_episode_ends(tmp_path):
    run = experiment(ours("ippo"), tmp_path, WonAtTheEnd("counted", Lifetimes, 7), **EVALUATING)
    run.run()
    assert read_runs(tmp_path)[0][0].evaluations[16]["win_rate"] == [4, 4]


def test_a_lambda_is_stored_and_configs_that_are_used_again_make_one_arm(tmp_path):
    task = PettingZooBatchTask("a", lambda: Lifetimes(), 4)
    first = experiment(ours("iql"), tmp_path, task, checkpoint_at_end=True, **EVALUATING)
    first.run()
    (checkpoint,) = tmp_path.rglob("*.pt")
    SafeExperiment.reload_from_file(checkpoint).run()
    SafeExperiment(first.task, first.algorithm_config, first.model_config, 1, first.config).run()
    assert [run.arm for run in read_runs(tmp_path)[0]] == ["safeiql"] * 2


def test_the_zombies_are_one_team_that_sees_vectors(tmp_path):
    task = task_config_registry["pettingzoo/zombies"].get_task()
    run = experiment(ours("mappo"), tmp_path, task, envs=1, frames=4, evaluation_episodes=1)
    check_env_specs(run.test_env)
    batch = trained(run).batches[0]
    assert batch["agents", "observation"].ndim == 4 and batch["state"].ndim == 3
    assert ("next", "agents", "reward") not in batch and torch.isfinite(weights(run)).all()


def test_arguments_out_of_range_are_named():
    with pytest.raises(ValueError, match="`players` must be 2, 3, 4 or 5, found 6"):
        HanabiTask(6)
    with pytest.raises(ValueError, match="`max_steps` must be a positive integer, found 0"):
        PettingZooBatchTask("a", Lifetimes, 0)
