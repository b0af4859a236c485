"""SMAX and Hanabi under BenchMARL. They need JAX: `make test-smax-tasks`."""

import pytest

pytest.importorskip("benchmarl")
pytest.importorskip("jaxmarl")

from benchmarl.environments import task_config_registry
from benchmarl.experiment import Callback
from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO

from benchmarl_plugin.experiments import experiment, ours, theirs, trained, weights
from torchrl_safe.benchmarl import HanabiTask, SafeExperiment, SmaxTask
from torchrl_safe.report import read_runs

EVALUATING = {"evaluation": True, "create_json": True, "evaluation_episodes": 4}
EVALUATING |= {"evaluation_interval": 200, "frames": 100, "build": SafeExperiment}


class Episodes(Callback):
    def on_evaluation_end(self, rollouts):
        self.rollouts = rollouts


def test_every_map_is_a_task():
    maps = {name.removeprefix("smax/") for name in task_config_registry if name[:5] == "smax/"}
    assert maps == set(MAP_NAME_TO_SCENARIO)


@pytest.mark.parametrize(
    ("algorithm", "task"),
    [
        (ours("qmix", double_dqn=True, n_steps=3), SmaxTask("3m")),
        (theirs("mappo"), SmaxTask("3m")),
        (ours("mappo", normalize_advantage=True), HanabiTask(2)),
        (theirs("qmix"), HanabiTask(3)),
    ],
)
def test_trains_and_evaluates_whole_episodes_by_the_teams_reward(algorithm, task, tmp_path):
    run, episodes = experiment(algorithm, tmp_path, task, **EVALUATING), Episodes()
    before = weights(run)
    trained(run, episodes)
    assert weights(run).isfinite().all() and (weights(run) != before).any()
    last = read_runs(tmp_path)[0][0].evaluations[200]
    ends = [x["next"] for x in episodes.rollouts]
    assert all(x["done"][-1] for x in ends)
    assert last["episode_length"] == [len(x) for x in ends]
    assert last["return"] == pytest.approx([x["reward"].sum().item() for x in ends])
    wins = [x["won"][-1].item() for x in ends] if isinstance(task, SmaxTask) else None
    assert last.get("win_rate") == wins
