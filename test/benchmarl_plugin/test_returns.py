"""The returns that the algorithms learn, on a game that pays 1 a step, with γ = 1 and λ = 1."""

import warnings

import pytest
import torch

pytest.importorskip("benchmarl")

from benchmarl.environments.pettingzoo.common import PettingZooClass
from pettingzoo.classic.tictactoe import tictactoe
from torchrl.envs import Compose, DTypeCastTransform, FlattenObservation, PettingZooWrapper

from benchmarl_plugin.experiments import experiment, loss_input, ours, theirs, trained, weights
from benchmarl_plugin.games import Lifetimes
from support import close
from torchrl_safe.benchmarl import PettingZooBatchTask

pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested")


def as_vectors(key, spec):
    flatten = FlattenObservation(1 - spec.ndim, -1, [key])
    return Compose(flatten, DTypeCastTransform(spec.dtype, torch.float32, [key]))


class Wrapped(PettingZooClass):
    """A game in TorchRL's own wrapper."""

    def __init__(self, make, **options):
        super().__init__("wrapped", {"max_cycles": 9})
        self.make, self.options = make, options

    def get_env_fun(self, num_envs, continuous_actions, seed, device):
        return lambda: PettingZooWrapper(self.make(), use_mask=True, **self.options)

    def get_env_transforms(self, env):
        specs = env.observation_spec.items(True, True)
        return [as_vectors(key, spec) for key, spec in specs if "observation" in key]

    def supports_discrete_actions(self):
        return True


def lifetimes(team_reward=None, **options):
    return PettingZooBatchTask("lifetimes", Lifetimes, 9, options=options, team_reward=team_reward)


def tensors(loss):
    return [*loss.named_parameters(), *loss.named_buffers()]


def assert_returns(data, *agents):
    close(data["a", "value_target"][..., 0].T, torch.tensor(agents).float(), 1e-5)


def collected(algorithm, task, folder, frames=8, constant=0.0):
    """A run whose networks give `constant`, and a collected batch as its loss gets it."""
    run = experiment(algorithm, folder, task, envs=1, frames=frames, gamma=1.0)
    (group,) = run.group_map
    for name, x in tensors(run.losses[group]):
        if name.endswith(("weight", "bias")):
            x.data.fill_(constant * name.endswith("2.bias"))
    return run, loss_input(run, next(iter(run.collector)), group)


def td_targets(run, data):
    """The priority is the squared distance from a Q-value of 0."""
    (loss,) = run.losses.values()
    loss(data)
    return data[loss.tensor_keys.priority].sqrt().squeeze(-1)


@pytest.mark.parametrize("cooperative", [None, True])
def test_an_episode_that_the_first_death_ends_ends_for_the_survivor(cooperative, tmp_path):
    algorithm = ours("mappo", lmbda=1.0, cooperative=cooperative)
    _, data = collected(algorithm, Wrapped(Lifetimes), tmp_path, frames=6)
    assert_returns(data, [2, 1, 2, 1, 2, 1], [2, 1, 2, 1, 2, 1])


@pytest.mark.parametrize(
    ("team_reward", "cooperative", "first", "second"),
    [
        (None, None, [2, 1, 0, 0], [4, 3, 2, 1]),
        ("sum", None, [6, 4, 0, 0], [6, 4, 2, 1]),
        ("sum", False, [4, 2, 0, 0], [6, 4, 2, 1]),
    ],
)
def test_the_return_follows_the_reward(team_reward, cooperative, first, second, tmp_path):
    algorithm = ours("mappo", lmbda=1.0, cooperative=cooperative)
    _, data = collected(algorithm, lifetimes(team_reward), tmp_path)
    assert_returns(data, first * 2, second * 2)


def test_only_those_who_reach_the_time_limit_bootstrap(tmp_path):
    _, data = collected(ours("ippo", lmbda=1.0), lifetimes(limit=2), tmp_path, 2, constant=10.0)
    assert_returns(data, [2, 1], [12, 11])


@pytest.mark.parametrize(
    ("name", "team_reward", "expected"),
    [
        ("vdn", "sum", [5, 4, 2, 1]),
        ("vdn", None, [2.5, 2, 1, 0.5]),
        ("iql", "sum", [[5, 5], [4, 4], [0, 2], [0, 1]]),
        ("iql", None, [[2, 3], [1, 3], [0, 2], [0, 1]]),
    ],
)
def test_a_target_of_three_steps(name, team_reward, expected, tmp_path):
    run, data = collected(ours(name, n_steps=3), lifetimes(team_reward), tmp_path)
    assert td_targets(run, data[torch.arange(7, -1, -1)]).flip(0).tolist() == expected * 2


@pytest.mark.parametrize(("name", "agents"), [("iql", 1), ("vdn", 2)])
@pytest.mark.parametrize(("double_dqn", "next_value"), [(False, 7), (True, 5)])
def test_double_q_learning_values_the_trained_networks_choice(
    name, agents, double_dqn, next_value, tmp_path
):
    run, data = collected(ours(name, double_dqn=double_dqn), lifetimes(), tmp_path, frames=1)
    for key, x in tensors(run.losses["a"]):
        if key.endswith("2.bias"):
            x.data.copy_(torch.tensor([5.0, 7.0] if key.startswith("target") else [0.0, -1.0]))
    data["a", "action"] = torch.zeros_like(data["a", "action"])
    assert (td_targets(run, data) == 1 + agents * next_value).all()


def test_advantages_are_normalised_over_the_living(tmp_path):
    algorithm = ours("mappo", lmbda=1.0, normalize_advantage=True)
    run, data = collected(algorithm, lifetimes(), tmp_path, frames=4)
    shift = torch.linspace(-0.1, 0.1, 8).reshape(4, 2)  # within the clip
    data["a", "log_prob"] = data["a", "log_prob"] - shift
    returns = torch.tensor([2.0, 4, 1, 3, 2, 1])
    expected = (returns - returns.mean()) / returns.std() * shift[data["a", "mask"]].exp()
    close(run.losses["a"](data)["loss_objective"], -expected.mean(), 1e-5)


@pytest.mark.parametrize(("n_steps", "model"), [(0, "mlp"), (2, "gru")])
def test_sums_that_cannot_be_made_are_refused(n_steps, model, tmp_path):
    with pytest.raises(ValueError, match=f"`n_steps` .*{n_steps}"):
        experiment(ours("qmix", n_steps=n_steps), tmp_path, lifetimes(), model)


def test_a_turn_mask_is_refused_and_the_cure_trains(tmp_path):
    run = experiment(ours("mappo"), tmp_path, Wrapped(tictactoe.env), envs=1, frames=12)
    with pytest.raises(RuntimeError, match=r"waiting for its turn.*PettingZooBatchTask"):
        run.run()
    task = PettingZooBatchTask("tictactoe", tictactoe.env, 9)
    run = experiment(ours("mappo", lmbda=1.0), tmp_path, task, envs=1, frames=40, gamma=1.0)
    batch = trained(run).batches[0]
    first = int(batch["next", "done"].flatten().nonzero()[0])
    result = batch["next", "player", "reward"][0, first]
    assert result.abs().sum() == 2
    close(loss_input(run, batch, "player")["player", "value_target"][0], result, 1e-5)


def test_qmix_on_a_group_of_one_is_silent_and_is_benchmarls(tmp_path):
    runs = [experiment(x("qmix"), tmp_path, lifetimes(lives=(3,))) for x in (ours, theirs)]
    before, batch = weights(runs[0]), runs[0].test_env.rollout(3, runs[0].policy).detach()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found, expected = (run.losses["a"](loss_input(run, batch, "a"))["loss"] for run in runs)
        runs[0].run()
    close(found, expected, 1e-5)
    assert not torch.equal(weights(runs[0]), before)
