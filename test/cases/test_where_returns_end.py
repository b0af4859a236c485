"""A return ends wherever the batch shows an end, and bootstraps unless it is terminated."""

import pytest
import torch
from tensordict import TensorDict
from torchrl import collectors, objectives
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import GymWrapper, SerialEnv

import torchrl_safe as safe
from cases.builders import (
    OWN_FLAGS,
    at_unit_reward,
    column,
    dqn,
    flags,
    returns,
    trained,
    transitions,
    wrapped,
)
from pipelines.games import Log, Solo
from support import assert_same, close

pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested")
LONG = "." * 20 + "t"


@pytest.mark.parametrize("cooperative", [None, True])
def test_a_survivors_return_ends_when_the_wrapper_resets_the_game_at_a_death(cooperative):
    data = wrapped([[".x", LONG]]).rollout(6, break_when_any_done=False)
    found = returns(at_unit_reward(data, ["agents"]), OWN_FLAGS, cooperative=cooperative)
    close(found.T, [[2, 1, 2, 1, 2, 1]] * 2)


@pytest.mark.parametrize("cooperative", [None, True])
def test_an_agents_return_ends_with_a_slice_that_only_the_teams_done_marks(cooperative):
    sampler = SliceSampler(slice_len=2, end_key=("next", "done"))
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(21), sampler=sampler, batch_size=6)
    buffer.extend(wrapped([[LONG, LONG]]).rollout(21))
    data = at_unit_reward(buffer.sample().exclude("is_init"), ["agents"])
    close(returns(data, OWN_FLAGS, cooperative=cooperative).T, [[2, 1, 2, 1, 2, 1]] * 2)


def test_a_return_ends_where_a_flattened_collectors_rows_meet():
    env = SerialEnv(2, lambda: GymWrapper(Solo([[LONG]], Log()), categorical_action_encoding=True))
    (data,) = collectors.Collector(env, env.rand_action, frames_per_batch=6, total_frames=6)
    close(returns(at_unit_reward(data.reshape(-1))), [3, 2, 1, 3, 2, 1])


def test_a_return_ends_before_is_init():
    data = at_unit_reward(transitions(6)).set("is_init", flags([1, 0, 0, 0, 1, 0]))
    close(returns(data), [4, 3, 2, 1, 2, 1])


@pytest.mark.parametrize("done_of_the_dead", [True, False])
def test_a_return_goes_on_where_a_collector_changes_its_ids_after_a_death(done_of_the_dead):
    env = wrapped([["x", "...x"]], done_on_any=False)
    (data,) = collectors.Collector(env, env.rand_action, frames_per_batch=4, total_frames=4)
    assert len(data["collector", "traj_ids"].unique()) > 1
    data["next", "agents", "done"][~data["agents", "mask"]] = done_of_the_dead
    close(returns(at_unit_reward(data, ["agents"]), OWN_FLAGS).T, [[1, 0, 0, 0], [4, 3, 2, 1]])


def test_a_death_that_only_the_next_mask_shows_does_not_bootstrap():
    def agents(alive, **entries):
        return TensorDict(mask=torch.tensor([alive]), batch_size=[1, 2], **entries)

    later = agents([False, True], state_value=column([[3, 5]]), reward=column([[1, 1]]))
    later.update({"done": flags([[0, 0]]), "terminated": flags([[0, 0]])})
    now = agents([True, True], state_value=column([[0, 0]]))
    data = TensorDict({"agents": now, "next": {"agents": later}}, [1])
    close(returns(data, OWN_FLAGS), [[1, 6]])


def without_terminated():
    """The second step is a time limit and the fourth a termination; and the same, spelt out."""
    data = transitions(4)
    data["next"].update({"done": flags([0, 1, 0, 1]), "truncated": flags([0, 1, 0, 0])})
    return data.exclude(("next", "terminated")), data.set(
        ("next", "terminated"), flags([0, 0, 0, 1])
    )


def test_a_time_limit_bootstraps_in_a_loss_where_there_is_no_terminated_entry():
    data, spelt_out = without_terminated()
    assert_same(trained(dqn(safe), data), trained(dqn(objectives), spelt_out), tol=1e-5)


def test_a_time_limit_bootstraps_in_an_estimator_where_there_is_no_terminated_entry():
    data = at_unit_reward(without_terminated()[0])
    close(returns(data.set(("next", "state_value"), column([0, 10, 0, 10]))), [12, 11, 2, 1])
