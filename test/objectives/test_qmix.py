"""QMIX and VDN against stock TorchRL, with dead agents and agents that cannot move."""

import pytest
import torch
from tensordict.nn import TensorDictModule

import torchrl_safe as safe
from builders.batches import team_q_batch
from builders.q_learning import QMIX_OPTIONS as OPTIONS
from builders.q_learning import build_qmix as build
from builders.q_learning import team_transitions as transitions
from support import NAN, assert_same, close, results, twins
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device", "float64")

KEEP = [True] * 5 + [False] * 3
ALIVE = ("agents", "alive")
every_option = pytest.mark.parametrize("options", OPTIONS, ids=str)


def pair(**options):
    return twins(lambda library: build(library, **options))


def mixing_only(loss, key):
    """Stock's loss, with a mixer that gets 0 for each agent that is False at `key`."""
    mixer = loss.mixer_network

    def silence(_, inputs):
        each = inputs[0]["agents", "chosen_action_value"]
        inputs[0]["agents", "chosen_action_value"] = each.where(inputs[0][key].unsqueeze(-1), 0)

    assert isinstance(mixer, TensorDictModule)
    mixer.register_forward_pre_hook(silence)
    return loss


@every_option
@pytest.mark.parametrize("how", ["dead", "no legal action"])
def test_an_agent_that_is_out_gives_the_mixer_0(options, how):
    ours, theirs = pair(**options)
    data = transitions(options).exclude("priority_weight")
    alive = torch.rand(8, 3) < 0.7
    alive[:5, 0], alive[5:] = True, False
    survives = alive & (torch.rand(8, 3) < 0.7)
    survives[:5, 0] = True
    data[ALIVE], data["next", ALIVE] = alive, survives
    expected = results(mixing_only(theirs, ALIVE), data[:5])

    for step in (data, data["next"]):
        step["agents", "observation"][~step[ALIVE]] = NAN
        if how != "dead":
            step["agents", "action_mask"][~step[ALIVE]] = False
    ours.loss_mask_key = ALIVE if how == "dead" else None
    assert_same(results(ours, data), expected)
    if how == "dead":
        assert_no_leak(ours, data, ALIVE)
        read = data.select(*ours.in_keys)
        close(ours(read.copy())["loss"], expected["loss"], 1e-9)
        close(ours(**read.flatten_keys("_")), expected["loss"], 1e-9)


def test_a_next_state_in_which_no_agent_can_move_is_worth_0():
    ours, theirs = pair()
    data = team_q_batch()
    data["next", "done"][:] = data["next", "terminated"][:] = True
    expected = results(theirs, data)
    data["next", "terminated"][:] = data["next", "agents", "action_mask"][:] = False
    assert_same(results(ours, data), expected)


@pytest.mark.parametrize("agents", [1, 3])
def test_a_next_mask_that_removes_the_whole_team(agents):
    ours, theirs = pair(agents=agents)
    ours.loss_mask_key = ALIVE
    data = team_q_batch(agents=agents).set(ALIVE, torch.ones(8, agents, dtype=torch.bool))
    data["next", ALIVE] = ~data[ALIVE]
    data["next", "done"][:], data["next", "terminated"][:] = True, False
    assert_same(results(ours, data), results(theirs, data))  # a truncation bootstraps
    data["next", "done"][:] = False
    found = results(ours, data)
    data["next", "done"][:] = data["next", "terminated"][:] = True
    assert_same(found, results(theirs, data))  # the team is out while the game goes on


def test_a_mask_is_not_needed_in_the_next_state():
    ours, theirs = pair()
    ours.loss_mask_key = ALIVE
    data = team_q_batch().set(ALIVE, torch.ones(8, 3, dtype=torch.bool))
    flat = data.select(*ours.in_keys, strict=False).flatten_keys("_")
    close(ours(**flat), theirs(data)["loss"], 1e-9)


def test_flags_that_each_agent_has_a_copy_of_are_the_teams():
    loss, data = build(safe, loss_mask_key=ALIVE), team_q_batch()
    data[ALIVE] = data["next", ALIVE] = torch.ones(8, 3, dtype=torch.bool)
    expected = results(loss, data)
    for flag in ("done", "terminated"):
        data["next", flag] = data["next", flag].unsqueeze(1).expand(8, 3, 1)
    assert_same(results(loss, data), expected)


@pytest.mark.parametrize("action_space", ["categorical", "one-hot"])
def test_double_dqn_values_the_trained_networks_legal_choice(action_space):
    loss = build(safe, "vdn", action_space, double_dqn=True, loss_mask_key=ALIVE)
    data = team_q_batch((32,), one_hot=action_space == "one-hot")
    for step in (data, data["next"]):
        step[ALIVE] = (torch.rand(32, 3) < 0.7).index_fill(1, torch.tensor(0), True)

    def q_values(params, step):
        with params.data.to_module(loss.local_value_network):
            return loss.local_value_network[0](step.copy())["agents", "action_value"]

    now, later = data["agents"], data["next"]
    ranked = q_values(loss.local_value_network_params, later)
    best = ranked.masked_fill(~later["agents", "action_mask"], -torch.inf).argmax(-1, True)
    each = q_values(loss.target_local_value_network_params, later).gather(-1, best)[..., 0]
    next_value = (each * (now["alive"] & later[ALIVE])).sum(-1, True) * ~later["terminated"]
    action = now["action"] if action_space == "categorical" else now["action"].argmax(-1)
    chosen = q_values(loss.local_value_network_params, data).gather(-1, action[..., None])[..., 0]
    error = (chosen * now["alive"]).sum(-1, True) - later["reward"] - 0.9 * next_value
    close(loss(data)["loss"], error.square().mean())
    loss.double_dqn = False
    assert not torch.isclose(loss(data)["loss"], error.square().mean())
    loss.double_dqn = True
    assert_no_leak(loss, data, ALIVE)


def test_double_dqn_needs_a_target_network():
    with pytest.raises(ValueError, match="`double_dqn=True` needs a target network"):
        build(safe, double_dqn=True, delay_value=False)
