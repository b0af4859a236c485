"""`unroll_targets`, against each network's run over the observations of a whole episode."""

import copy

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch import nn

import torchrl_safe as safe
from builders.batches import q_batch, team_q_batch
from builders.networks import q_network, reads
from builders.q_learning import build_dqn, with_moved_targets
from support import ACTIONS, FEATURES, MASK, NAN, close, stock

pytestmark = pytest.mark.usefixtures("float64")
SIZE, LENGTHS = 3, [4, 1, 6]


def network(memory, group=()):
    seen, code, value = ((*group, name) for name in ("observation", "code", "action_value"))
    trunk = memory(FEATURES, SIZE, in_key=seen, out_key=code)
    head = reads(nn.Linear(SIZE, ACTIONS), code, value)
    return q_network(TensorDictSequential(trunk, head), group=group)


def episode(length, group=()):
    steps = (team_q_batch if group else q_batch)((length,))
    for key in ((*group, "observation"), (*group, "action_mask")):
        steps["next", key][:-1] = steps[key][1:]
    time = torch.arange(length).unsqueeze(-1)
    ends = {"done": time == length - 1, "terminated": (time == length - 1) & (length == 4)}
    steps["next"].update(ends | {"is_init": time < 0})
    return steps.set("is_init", time == 0)


def own_run(policy, params, steps, group):
    """The Q-values at each observation, the last included, from a state of zeros."""
    policy = copy.deepcopy(policy)
    params.data.clone().to_module(policy, use_state_dict=False)
    trunk, head = policy[0]
    key = (*group, "observation")
    seen = torch.cat([steps[key], steps["next", key][-1:]])
    codes = next(trunk.children())(seen.movedim(0, -2))[0].movedim(-2, 0)
    return head.module(codes)


def squared_errors(policy, online, target, steps, is_double, group=()):
    q, later = (own_run(policy, params, steps, group) for params in (online, target))
    ranked = (q if is_double else later)[1:].masked_fill(
        ~steps["next", (*group, "action_mask")], -1e9
    )
    best = later[1:].gather(-1, ranked.argmax(-1, True)).flatten(1).sum(1, True)
    chosen = q[:-1].gather(-1, steps.get((*group, "action"))[..., None]).flatten(1).sum(1, True)
    return (chosen - steps["next", "reward"] - 0.9 * ~steps["next", "terminated"] * best).square()


def laid_out(episodes, layout):
    if layout == "flat":
        return torch.cat(episodes)
    rows = [steps.copy().set(MASK, torch.ones(steps.shape, dtype=torch.bool)) for steps in episodes]
    data = torch.stack([torch.cat([x, torch.zeros_like(rows[2][len(x) :])]) for x in rows])
    for x in data.values(True, True):
        if x.is_floating_point():
            x[~data[MASK]] = NAN
    return data


@pytest.mark.parametrize("layout", ["flat", "zeros", "skip"])
@pytest.mark.parametrize(
    ("memory", "is_double"),
    [(safe.GRUModule, True), (safe.LSTMModule, False), (stock.GRUModule, False)],
)
def test_dqn(memory, is_double, layout, device):
    policy, episodes = network(memory), [episode(length) for length in LENGTHS]
    options = {"double_dqn": is_double, "fill": "skip" if layout == "skip" else "zeros"}
    loss = build_dqn(safe, copy.deepcopy(policy), unroll_targets=True, **options)
    params = loss.value_network_params, loss.target_value_network_params
    expected = torch.cat([squared_errors(policy, *params, steps, is_double) for steps in episodes])
    close(loss(laid_out(episodes, layout))["loss"], expected.mean(), 1e-10)


def test_discrete_cql(device):
    policy, episodes = network(safe.GRUModule), [episode(length) for length in LENGTHS]
    options = {"action_space": "categorical", "unroll_targets": True}
    loss = with_moved_targets(safe.DiscreteCQLLoss(copy.deepcopy(policy), **options))
    params = loss.value_network_params, loss.target_value_network_params
    expected = torch.cat([squared_errors(policy, *params, steps, False) for steps in episodes])
    close(loss(laid_out(episodes, "padded"))["loss_qvalue"], expected.mean() / 2, 1e-10)


@pytest.mark.parametrize("layout", ["flat", "padded"])
def test_a_team(layout, device):
    group = ("agents",)
    policy, episodes = network(safe.GRUModule, group), [episode(n, group) for n in LENGTHS]
    mix = reads(stock.VDNMixer(3, device), (*group, "chosen_action_value"), "chosen_action_value")
    options = {"action_space": "categorical", "unroll_targets": True}
    loss = with_moved_targets(safe.QMixerLoss(copy.deepcopy(policy), mix, **options))
    params = loss.local_value_network_params, loss.target_local_value_network_params
    expected = torch.cat(
        [squared_errors(policy, *params, steps, False, group) for steps in episodes]
    )
    close(loss(laid_out(episodes, layout))["loss"], expected.mean(), 1e-10)


def test_a_slice_starts_from_its_stored_state_and_reads_no_other():
    policy, steps = network(safe.GRUModule), episode(6)
    loss = safe.DQNLoss(policy, action_space="categorical", delay_value=False, unroll_targets=True)
    loss.make_value_estimator(gamma=0.9)
    loss(steps)
    states = policy[0][0].gru(steps["observation"][:2])[1].detach()
    tail = steps[2:].clone().set("is_init", steps["is_init"][:4])
    tail["recurrent_state"], tail["next", "recurrent_state"] = torch.full((2, 4, 1, SIZE), NAN)
    tail["recurrent_state"][0] = states
    loss(tail)
    close(tail["td_error"], steps["td_error"][2:], 1e-10)


def test_what_cannot_be_unrolled_is_refused():
    with pytest.raises(ValueError, match="needs a recurrent network"):
        build_dqn(safe, unroll_targets=True)
    loss = build_dqn(safe, network(safe.GRUModule), unroll_targets=True)
    with pytest.raises(ValueError, match="transitions of one step"):
        loss(safe.MultiStep(0.9, 2)(episode(4)))
    trunk = TensorDictSequential(*network(safe.GRUModule)[0], selected_out_keys=["action_value"])
    with pytest.raises(ValueError, match="which the network drops"):
        build_dqn(safe, q_network(trunk), unroll_targets=True)(episode(4))
