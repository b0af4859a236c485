"""On PettingZoo's Knights, Archers and Zombies, where whoever walks off the field dies."""

import pytest
import torch

pytest.importorskip("benchmarl")

from benchmarl.algorithms import EnsembleAlgorithmConfig
from benchmarl.environments import VmasTask
from benchmarl.environments.pettingzoo.common import PettingZooClass
from benchmarl.experiment import Callback
from pettingzoo.butterfly.knights_archers_zombies import knights_archers_zombies
from tensordict.utils import expand_as_right
from torchrl.data import Binary
from torchrl.envs import (
    DoubleToFloat,
    FlattenObservation,
    MarlGroupMapType,
    PettingZooWrapper,
    RenameTransform,
    Transform,
)

from benchmarl_plugin.experiments import (
    CONTINUOUS_NAMES,
    every_algorithm,
    experiment,
    loss_input,
    ours,
    theirs,
    trained,
    weights,
)
from support import NAN, close

pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested")
GAME = {"max_cycles": 12, "max_zombies": 1, "max_arrows": 1, "line_death": True}
ONE_TEAM = {"group_map": MarlGroupMapType.ALL_IN_ONE_GROUP}


class Zombies(PettingZooClass):
    """The game in TorchRL's wrapper. `transforms` makes a list of them for an environment."""

    def __init__(self, transforms=None, **config):
        super().__init__("zombies", GAME | config)
        self.transforms = transforms

    def get_env_fun(self, num_envs, continuous_actions, seed, device):
        game = dict(self.config)
        options = {key: game.pop(key) for key in ("group_map", "return_state") if key in game}
        options |= {"use_mask": True, "done_on_any": False, "seed": seed}

        def make():
            env = PettingZooWrapper(knights_archers_zombies.parallel_env(**game), **options)
            tables = [key for key in env.observation_keys if key[-1] != "mask"]
            flatten = FlattenObservation(-2, -1, in_keys=tables)
            return env.append_transform(flatten).append_transform(DoubleToFloat(tables))

        return make

    def supports_discrete_actions(self):
        return True

    def get_env_transforms(self, env):
        return [Reckless(env.group_map), *(self.transforms(env) if self.transforms else [])]


class Reckless(Transform):
    """The first agent of each group backs off the field, so that short runs have deaths."""

    def __init__(self, groups):
        super().__init__()
        self.groups = list(groups)

    def _inv_call(self, step):
        for group in self.groups:
            step[group, "action"] = step[group, "action"].index_fill(-1, torch.tensor(0), 1)
        return step


class NanForTheDead(Transform):
    """What the policy and the loss get from an environment that reports NaN for the dead."""

    def __init__(self, groups):
        super().__init__()
        self.groups = list(groups)

    def _step(self, step, later):
        for group in self.groups:
            agents = later[group]
            agents["observation"] = agents["observation"].masked_fill(agents["terminated"], NAN)
            agents["reward"] = agents["reward"].masked_fill(~step[group, "mask"][..., None], NAN)
        return later


def nan_for_the_dead(env):
    return [NanForTheDead(env.group_map)]


class PoisonTheRest(Callback):
    """Also the entries that the policy wrote for the dead, and their flags."""

    def __init__(self, groups):
        super().__init__()
        self.groups = groups

    def on_batch_collected(self, batch):
        for group in self.groups:
            dead = batch[group, "mask"].reshape(batch[group].shape) == 0
            assert dead.any()
            # An agent that is out of the mask and not done would be waiting for its turn.
            for agents, kept in ((batch[group], ["done"]), (batch["next", group], [])):
                for key, x in agents.exclude("mask", *kept).items(True, True):
                    poison = NAN if x.is_floating_point() else ~x if x.dtype == torch.bool else -99
                    agents[key] = torch.where(expand_as_right(dead, x), poison, x)


def zombies(algorithm, folder, transforms=None, config=ONE_TEAM, **options):
    return experiment(
        algorithm, folder, Zombies(transforms, **config), envs=1, frames=14, **options
    )


def weights_after(run, *callbacks):
    before = weights(run)
    trained(run, *callbacks)
    assert not torch.equal(weights(run), before)
    return weights(run)


def assert_poison_changes_no_weight(algorithm, folder, **options):
    clean = weights_after(zombies(algorithm, folder, **options))
    run = zombies(algorithm, folder, nan_for_the_dead, **options)
    assert torch.equal(weights_after(run, PoisonTheRest(run.group_map)), clean)


@every_algorithm
def test_nan_in_dead_agents_entries_changes_no_weight(name, tmp_path):
    assert_poison_changes_no_weight(ours(name), tmp_path)


@pytest.mark.parametrize("name", ["mappo", "masac", "iql", "qmix"])
def test_nor_in_a_cooperative_team(name, tmp_path):
    assert_poison_changes_no_weight(ours(name, cooperative=True), tmp_path)


@every_algorithm
def test_it_ruins_benchmarls_own_run(name, tmp_path):
    run = zombies(theirs(name), tmp_path, nan_for_the_dead)
    if name in ("iql", "vdn", "qmix"):
        assert weights_after(run).isnan().any()
    else:
        with pytest.raises(RuntimeError, match="probability tensor contains"):
            run.run()


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (ours("mappo"), {"model": "gru"}),
        (ours("qmix"), {"model": "gru"}),
        (ours("masac", coupled_discrete_values=False), {}),
        (ours("masac"), {"config": {"return_state": True}}),
        (ours("ippo"), {"collect_with_grad": True, "share_policy_params": False}),
        (
            EnsembleAlgorithmConfig({"archer": ours("vdn"), "knight": ours("isac")}),
            {"config": {"num_archers": 1}},
        ),
    ],
    ids=["gru mappo", "gru qmix", "decoupled", "two groups", "with grad", "ensemble"],
)
def test_nor_in_other_setups(algorithm, options, tmp_path):
    assert_poison_changes_no_weight(algorithm, tmp_path, **options)


def episode(run):
    """The first agent dies, and the others are truncated."""
    with torch.no_grad():
        batch = run.test_env.rollout(99, run.policy).unsqueeze(0)
    last = batch[0, -1]
    assert last["agents", "mask"].tolist() == [False, True, True, True]
    assert not last["next", "agents", "mask"].any() and not last["next", "terminated"]
    batch["next", "agents", "reward"] = torch.randn(*batch["agents"].shape, 1)
    return batch


@pytest.mark.parametrize("name", ["ippo", "isac", "iql"])
def test_the_loss_is_benchmarls_over_the_living(name, tmp_path):
    run, stock = zombies(ours(name), tmp_path), zombies(theirs(name), tmp_path)
    batch = episode(run)
    found = run.losses["agents"](loss_input(run, batch))
    data = loss_input(stock, batch)
    stock.losses["agents"].reduction = "none"
    expected = stock.losses["agents"](data)
    for key in [key for key in expected.sorted_keys if key.startswith("loss")]:
        close(found[key], expected[key][data["agents", "mask"]].mean(), 1e-5)


@pytest.mark.parametrize("cooperative", [True, False])
def test_the_return_of_one_who_dies(cooperative, tmp_path):
    run = zombies(ours("mappo", cooperative=cooperative, lmbda=1.0), tmp_path, gamma=1.0)
    batch = episode(run)
    batch["next", "agents", "reward"] = torch.randn(*batch.shape, 1, 1).repeat(1, 1, 4, 1)
    data = loss_input(run, batch)
    alive, reward = batch["agents", "mask"][0], batch["next", "agents", "reward"][0, ..., 0]
    last = data["next", "agents", "state_value"][-1, 1:].mean()
    afterwards = reward[~alive[:, 0], 1:].mean(-1).sum() + last
    expected = reward[alive[:, 0], 0].sum() + cooperative * afterwards
    close(data["agents", "value_target"][0, 0, 0], expected, 1e-5)


@torch.no_grad()
def test_a_team_bootstraps_from_its_survivors_even_when_truncated(tmp_path):
    run = zombies(ours("vdn"), tmp_path)
    batch, network = episode(run)[0], run.algorithm.get_policy_for_loss("agents")
    now, later = (network(step.clone())["agents"] for step in (batch, batch["next"]))
    alive, survives = now["mask"], ~later["terminated"][..., 0]
    chosen = now["action_value"].gather(-1, batch["agents", "action"][..., None])[..., 0]
    reward = (later["reward"][..., 0] * alive).mean(-1)
    target = reward + run.config.gamma * (later["action_value"].amax(-1) * survives).sum(-1)
    found = run.losses["agents"](loss_input(run, batch[None]))["loss"]
    close(found, ((chosen * alive).sum(-1) - target).square().mean(), 1e-5)


def test_a_group_that_is_wiped_out_does_not_bootstrap(tmp_path):
    run = zombies(ours("qmix"), tmp_path, config={"num_archers": 1})
    with torch.no_grad():
        batch = run.test_env.rollout(99, run.policy).unsqueeze(0)
    assert not batch["next", "terminated"].any()
    loss, data = run.losses["archer"], loss_input(run, batch, "archer")
    (death,) = data["next", "archer", "terminated"].flatten().nonzero()[0]
    errors = []
    for _ in range(2):
        loss(data)
        errors.append(data["td_error"].clone())
        loss.target_mixer_network_params.data.apply_(lambda x: x + 1)
    assert errors[0][death] == errors[1][death] > 0 and errors[0][0] != errors[1][0]


def renamed(env):
    return [RenameTransform([("agents", "mask")], [("agents", "alive")])]


def test_the_mask_can_be_renamed_or_turned_off(tmp_path):
    usual = weights_after(zombies(ours("iql"), tmp_path))
    named = weights_after(zombies(ours("iql", agent_mask_key="alive"), tmp_path, renamed))
    off = weights_after(zombies(ours("iql", agent_mask_key=None), tmp_path))
    assert torch.equal(named, usual)
    close(off, weights_after(zombies(theirs("iql"), tmp_path)), 1e-5)
    assert not torch.allclose(off, usual, atol=1e-3)


@pytest.mark.parametrize("key", ["alive", "observation"])
def test_a_name_that_is_no_mask_is_refused(key, tmp_path):
    with pytest.raises(ValueError, match=f"`agent_mask_key` is '{key}'.*'mask': \\(4,\\)"):
        zombies(ours("mappo", agent_mask_key=key), tmp_path)


class FirstDiesAtOnce(Transform):
    """A float `[agents, 1]` mask, in an environment whose end flags are the team's."""

    def _reset(self, _, step):
        return step.set(("agents", "mask"), torch.ones(*step["agents"].shape, 1))

    def _step(self, step, later):
        later["agents", "mask"] = step["agents", "mask"].index_fill(-2, torch.tensor(0), 0)
        later["agents", "observation"][:, 0] = NAN
        return later

    def transform_observation_spec(self, spec):
        spec["agents", "mask"] = Binary(1, (*spec["agents"].shape, 1), dtype=torch.float32)
        return spec


def continuous(algorithm, folder, monkeypatch, **options):
    task = VmasTask.BALANCE.get_from_yaml()
    monkeypatch.setattr(type(task), "get_env_transforms", lambda *_: [FirstDiesAtOnce()])
    return experiment(algorithm, folder, task, frames=8, prefer_continuous_actions=True, **options)


@pytest.mark.parametrize("name", ["mappo", *CONTINUOUS_NAMES])
def test_continuous_actions_and_a_death_that_no_flag_marks(name, tmp_path, monkeypatch):
    clean = weights_after(continuous(ours(name), tmp_path, monkeypatch))
    run = continuous(ours(name), tmp_path, monkeypatch)
    assert torch.equal(weights_after(run, PoisonTheRest(["agents"])), clean)


@pytest.mark.parametrize("name", CONTINUOUS_NAMES)
def test_a_continuous_loss_is_benchmarls_over_the_living(name, tmp_path, monkeypatch):
    run, stock = (continuous(config(name), tmp_path, monkeypatch) for config in (ours, theirs))
    with torch.no_grad():
        data = loss_input(run, run.test_env.rollout(4, run.policy))
    alive = data["agents", "mask"].squeeze(-1) != 0
    assert not alive.all()
    by_hand = data.clone()
    for agents in (by_hand["agents"], by_hand["next", "agents"]):
        agents.update(
            agents.select("observation", "action", strict=False).masked_fill(
                agents["mask"][..., 0] == 0, 0
            )
        )
    by_hand["next", "agents", "terminated"] = by_hand["next", "agents", "mask"] == 0
    stock.losses["agents"].reduction = "none"
    sides = []
    for each, given in ((run, data), (stock, by_hand)):
        torch.manual_seed(0)
        sides.append(each.losses["agents"](given))
    for key in [key for key in sides[1].sorted_keys if key.startswith("loss")]:
        close(sides[0][key], sides[1][key][alive].mean(), 1e-5)
