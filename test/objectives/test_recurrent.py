"""Slices of a replay buffer, against a network that takes each step from its stored state."""

import pytest
import torch
from torch import nn
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

import torchrl_safe as safe
from builders.recurrent import (
    CONTINUOUS,
    DISCRETE,
    IDS,
    ON_POLICY,
    SLICE,
    OneStep,
    build,
    episodes,
    memory,
    outputs,
)
from support import MASK, NAN, VERSION, assert_same, close, since, stock

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore")]


def slices(steps, **options):
    options = {"slice_len": SLICE, "traj_key": IDS, "strict_length": False} | options
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(20), sampler=SliceSampler(**options))
    buffer.extend(steps)
    return buffer.sample(6 * SLICE).exclude("index")


def assert_stepwise(name, gru, data, rows, **options):
    expected = outputs(build(name, gru, is_stepwise=True), rows)
    assert_same(outputs(build(name, gru, **options), data), expected)


@pytest.mark.parametrize("name", DISCRETE + ON_POLICY + CONTINUOUS[: 8 if VERSION >= 14 else 7])
def test_flat_slices(name):
    gru = memory()
    data = slices(episodes(gru, name))
    assert_stepwise(name, gru, data, data)


@pytest.mark.parametrize("library", [stock, safe], ids=["stock", "safe"])
@pytest.mark.parametrize("name", ["DQN", "DiscreteSAC", "SAC"])
def test_n_step_slices(name, library):
    gru = memory(library)
    data = slices(safe.MultiStep(0.99, 3)(episodes(gru, name)))
    assert_stepwise(name, gru, data, data)


@since(13)
@pytest.mark.parametrize("shape", [(-1,), (6, SLICE)])
@pytest.mark.parametrize(
    ("name", "fill"), [("DQN", "zeros"), ("DQN", "skip"), ("DiscreteSAC", "copy"), ("SAC", "skip")]
)
@pytest.mark.parametrize("library", [stock, safe], ids=["stock", "safe"])
def test_padded_slices(name, fill, shape, library):
    gru = memory(library)
    data = slices(episodes(gru, name), pad_output=True).reshape(shape)
    assert not data[MASK].all()
    for step in (data, data["next"]):
        step["observation"][~data[MASK]] = step["recurrent_state"][~data[MASK]] = NAN
    assert_stepwise(name, gru, data, data[data[MASK]].exclude(MASK), fill=fill)


@since(15)
@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG", "IQL", "REDQ", "TQC", "Reinforce"])
def test_a_drop_in_keeps_the_rows_of_torchrls_module(name):
    """Flattened, or with an episode at each padded step, its backward pass would be quadratic."""
    gru, calls = memory(), []
    data = slices(episodes(gru, name), pad_output=True).reshape(6, SLICE)
    data["is_init"][~data[MASK]] = True
    loss = build(name, gru)
    with nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: calls.append(args[0]) if isinstance(module, nn.GRU) else None
    ):
        found = outputs(loss, data)
    assert calls and all(isinstance(x, torch.Tensor) and x.shape[1] == SLICE for x in calls)
    if name in ("DDPG", "IQL", "Reinforce"):  # the others draw noise for each row
        assert_same(found, outputs(build(name, gru, fill="skip"), data))


@pytest.mark.parametrize("name", ["DQN", "DDPG"])
def test_rows_in_which_an_episode_ends(name):
    gru = memory()
    data = episodes(gru, name).reshape(3, 6)
    assert_stepwise(name, gru, data, data)


def test_continuous_cql_refuses():
    with pytest.raises(ValueError, match="repeats each step"):
        build("CQL", gru := memory())(slices(episodes(gru, "CQL")))


def test_a_masked_function_in_recurrent_mode():
    gru = memory()
    data = slices(episodes(gru, "DQN"))

    @safe.masked
    def next_features(data):
        return gru(data["next"].copy())["features"]

    expected = OneStep(gru.gru)(data["next", "observation"], data["next", "recurrent_state"])
    with stock.set_recurrent_mode(True):
        close(next_features(data), expected)


@pytest.mark.parametrize("library", [stock, safe], ids=["stock", "safe"])
@pytest.mark.parametrize("name", ["DiscreteSAC", "DiscreteIQL", "ClipPPO", "SAC", "TD3"])
def test_nothing_puts_it_under_vmap(name, library):
    gru = memory(library)
    data = slices(episodes(gru, name))
    found, told = (outputs(build(name, gru, deactivate_vmap=x), data) for x in (False, True))
    assert_same(found, told)


def test_n_step_sequences_stay_whole_in_a_buffer_that_kept_only_their_lengths():
    loss, data = build("DQN", gru := memory(safe)), safe.MultiStep(0.99, 3)(episodes(gru, "DQN"))
    expected = outputs(loss, data)
    data["recurrent_state"][1:] += ~data["is_init"][1:, None]  # which a restart would take up
    assert_same(outputs(loss, data.exclude("gamma", "nonterminal")), expected, tol=1e-6)


STATES = ("recurrent_state", ("next", "recurrent_state"))


@pytest.mark.parametrize("name", [*DISCRETE, "ClipPPO", "DDPG", "IQL"])
def test_whole_episodes_need_no_stored_state(name):
    loss, data = build(name, gru := memory(safe)), episodes(gru, name)
    assert_same(outputs(loss, data.exclude(*STATES)), outputs(loss, data))


@pytest.mark.parametrize("name", ["SAC", "TD3", "REDQ"])
def test_a_drop_ins_recurrent_ensemble_asks_for_its_states(name):
    with pytest.raises(KeyError, match="Run a critic as you collect"):
        build(name, gru := memory(safe))(episodes(gru, name).exclude(*STATES))


def test_a_recurrent_critic_needs_time_last():
    gae = build("ClipPPO", gru := memory(safe)).value_estimator
    with pytest.raises(ValueError, match="Transpose the batch"):
        gae(episodes(gru, "ClipPPO").reshape(3, 6), time_dim=0)


@pytest.mark.parametrize("name", ["SAC", "IQL", "Reinforce"])
def test_a_drop_in_leaves_the_callers_next_states_as_they_were(name):
    loss, data = build(name, gru := memory(safe)), episodes(gru, name)
    stored = data["next", "recurrent_state"].clone()
    loss(data)
    close(data["next", "recurrent_state"], stored, 0)
