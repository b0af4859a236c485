"""With no mask named, padding and dead agents do not count, and a turn mask is refused."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.collectors.utils import split_trajectories
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import GymWrapper, PettingZooWrapper

import torchrl_safe as safe
from cases.builders import (
    MASK,
    OWN_FLAGS,
    REFUSED,
    at_unit_reward,
    discrete_actor,
    linear,
    ppo,
    q_critic,
    trained,
    transitions,
    with_targets,
    wrapped,
)
from pipelines.games import FEATURES, Log, Solo
from support import assert_same, close, since

pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested")
AGENTS = ("agents",)


@torch.no_grad()
def team_rollout(scripts, steps):
    """From the wrapper, with the entries that PPO reads."""
    env = wrapped(scripts, done_on_any=False)
    data = env.rollout(steps, discrete_actor(AGENTS), break_when_any_done=False)
    for name in ("advantage", "value_target"):
        data["agents", name] = torch.randn(*data["agents"].shape, 1)
    return data


def assert_ppo_learns_from(keep, data, **options):
    rows = data["agents"].exclude("mask")[keep]
    found = trained(ppo(safe, AGENTS, **options), data)
    assert_same(found, trained(ppo(objectives), rows), tol=1e-5)


def test_the_wrappers_dead_agents_do_not_count():
    data = team_rollout([["x", "...x"]], 8)
    assert_ppo_learns_from(torch.tensor([[1, 1], [0, 1], [0, 1], [0, 1]] * 2).bool(), data)


@since(13)
def test_the_padding_of_slices_does_not_count_beside_a_named_mask():
    sampler = SliceSampler(
        slice_len=4, end_key=("next", "done"), strict_length=False, pad_output=True
    )
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(12), sampler=sampler, batch_size=24)
    buffer.extend(team_rollout([["x", ".x"], [".x", "...x"]], 12))
    data = buffer.sample()
    assert not data[MASK].all()
    keep = data["agents", "mask"] & data[MASK].unsqueeze(-1)
    assert_ppo_learns_from(keep, data, loss_mask_key=("agents", "mask"))


def split_rollout():
    """A rollout whose last episode is unfinished, and its padded episodes."""
    game = Solo([["...x"], [".t"], ["....x"]], Log())
    data = GymWrapper(game, categorical_action_encoding=True).rollout(9, break_when_any_done=False)
    return data, split_trajectories(data.clone())


def test_the_advantages_of_a_split_rollout_are_those_of_the_rollout():
    data, episodes = split_rollout()
    options = {"gamma": 0.9, "lmbda": 0.8, "value_network": linear(1, "state_value")}
    found = safe.GAE(**options, average_gae=True)(episodes)["advantage"]
    right = objectives.value.GAE(**options, average_gae=True)(data)["advantage"]
    close(found[episodes["mask"]], right, 1e-5)
    assert not found[~episodes["mask"]].any()


def test_multi_step_takes_no_next_state_from_the_padding_of_a_split_rollout():
    data, episodes = split_rollout()
    found = safe.MultiStep(0.9, 3)(episodes)["next", "observation"][episodes["mask"]]
    close(found, data["next", "observation"][[2, 3, 3, 3, 5, 5, 8, 8, 8]])


def test_a_turn_based_game_is_refused_naming_own_turns():
    from pettingzoo.classic.tictactoe import tictactoe

    env = PettingZooWrapper(tictactoe.env(), use_mask=True)
    data = at_unit_reward(env.rollout(9), ["player_1"])
    gae = safe.GAE(gamma=1, lmbda=1, value_network=None)
    gae.set_keys(**{name: ("player_1", name) for name in OWN_FLAGS})
    gae.set_keys(value=("player_1", "state_value"))
    with pytest.raises(REFUSED, match="own_turns"):
        gae(data)


class SeesAnImage(nn.Linear):
    def forward(self, observation, image):
        return super().forward(observation) + image.mean((-3, -2, -1))[..., None, None]


def test_where_only_a_shape_could_tell_three_agents_from_three_channels_agent_keys_is_asked_for():
    data = TensorDict(transitions(4, 3).to_dict(), [4])
    data["alive"] = torch.tensor([True, False, True]).expand(4, 3)
    data["image"], data["next", "image"] = torch.randn(2, 4, 3, 2, 2)
    critic = TensorDictModule(SeesAnImage(FEATURES, 1), ["observation", "image"], ["state_value"])
    options = {"gamma": 0.9, "lmbda": 0.8, "value_network": critic}
    with pytest.raises(REFUSED, match="agent_keys"):
        safe.GAE(**options, loss_mask_key="alive")(data.copy())

    found = safe.GAE(**options, loss_mask_key="alive", agent_keys=["observation"])(data.copy())
    right = objectives.value.GAE(**options)(data.copy())
    close(found["advantage"][:, ::2], right["advantage"][:, ::2], 1e-5)


def test_ddpg_reads_the_mask_of_the_group_that_holds_its_q_values():
    def ddpg(library, group):
        torch.manual_seed(1)
        loss = library.DDPGLoss(linear(2, "action", group), q_critic(group))
        loss.set_keys(state_action_value=(*group, "state_action_value"))
        return with_targets(loss, gamma=0.9)

    each, alive = transitions(3, 2, is_continuous=True), torch.tensor([[True, False]] * 3)
    each["next", "reward"][:, 1] = each["next", "reward"][:, 0]
    later = each["next"][:, 0].exclude("observation")
    later["agents"] = each["next"].select("observation")
    data = TensorDict({"agents": each.exclude("next").set("mask", alive), "next": later}, [3])
    found = trained(ddpg(safe, AGENTS), data)
    assert_same(found, trained(ddpg(objectives, ()), each[alive]), tol=1e-5)
