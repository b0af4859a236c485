"""The three comparisons under each option of the losses that we compute. A new option fails."""

import inspect
from functools import partial

import pytest
import torch

import torchrl_safe as safe
from builders import on_policy
from builders.batches import batch
from builders.networks import masked_actor
from builders.q_learning import DQN_OPTIONS, QMIX_OPTIONS
from conformance.rows import ROWS
from support import (
    MASK,
    VERSION,
    assert_ignores_poison,
    assert_no_nan_in_backward,
    assert_same,
    at,
    padded,
    results,
    stock,
    twins,
)
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device", "float64")

PPO = [
    {},
    {"normalize_advantage": True},
    {"normalize_advantage": True, "normalize_advantage_exclude_dims": (-1,)},
    {"reduction": "sum"},
    {"reduction": "none"},
    {"entropy_bonus": False},
    {"entropy_coeff": 0.3, "critic_coeff": 0.7, "samples_mc_entropy": 3},
    {"critic_coeff": 0.0},
    {"loss_critic_type": "l2", "clip_value": 0.3},
    {"loss_critic_type": "l1", "log_explained_variance": False},
    {"functional": False},
    {"separate_losses": True},
]
if VERSION >= 14:
    PPO += [{"delay_actor": True}, {"max_importance_ratio": 1.1}]
    PPO += [{"delay_actor": True, "max_importance_ratio": 1.1}]
OPTIONS = {
    "PPOLoss": PPO,
    "ClipPPOLoss": [
        *PPO,
        {"clip_epsilon": 0.05, "clip_value": True},
        *[{"clip_epsilon": (0.05, 0.3)}] * (VERSION >= 14),
    ],
    "KLPENPPOLoss": [
        *PPO,
        {"dtarg": 10.0, "decrement": 0.25, "beta": 2.0},
        {"dtarg": 1e-4, "increment": 3.0, "samples_mc_kl": 2},
    ],
    "A2CLoss": [
        {},
        {"reduction": "sum", "entropy_coeff": 0.3, "critic_coeff": 0.7, "samples_mc_entropy": 2},
        {"reduction": "none", "loss_critic_type": "l1"},
        {"entropy_bonus": False, "loss_critic_type": "l2", "clip_value": 0.3},
        {"functional": False, "separate_losses": True},
        {"critic_coeff": None},
    ],
    "DiscreteSACLoss": [
        {},
        {"action_space": "one-hot"},
        {"reduction": "sum", "loss_function": "l2"},
        {"reduction": "none", "scalar_output_mode": "exclude"},
        {"num_qvalue_nets": 3, "loss_function": "l1", "alpha_init": 0.3},
        {"num_qvalue_nets": 1, "fixed_alpha": True},
        {"min_alpha": 2.0, "max_alpha": 3.0},
        {"delay_qvalue": False, "separate_losses": True},
        {"skip_done_states": True},
        {"deactivate_vmap": True},
        {"use_prioritized_weights": False},
    ],
    "DQNLoss": DQN_OPTIONS,
    "QMixerLoss": QMIX_OPTIONS,
}
# With an illegal action, this target differs from TorchRL's on purpose.
AUTOMATIC = {"DiscreteSACLoss": {"target_entropy": "auto", "target_entropy_weight": 0.7}}
# Each is compared with TorchRL in its loss's own tests.
TESTED_ELSEWHERE = {"actor", "critic", "device", "advantage_norm", "num_actions"}
REFUSED_BY_STOCK = {"gamma", "advantage_key", "value_target_key", "value_key", "priority_key"}

every_case = pytest.mark.parametrize(
    ("name", "options"), [(name, x) for name, each in OPTIONS.items() for x in each], ids=str
)


def build(name, library, **options):
    if ROWS[name].has_returns:
        return on_policy.build(library, name, **options)
    return ROWS[name].build(library, **options)


def batches(name, options, shape=(8,), legal=0.6):
    """With what a loss may be given and without: advantages, or prioritised replay's weights."""
    if ROWS[name].has_returns:
        data = batch(masked_actor(safe), shape, legal)
        return [data.exclude("next"), data.exclude("advantage", "value_target", "state_value")]
    data = ROWS[name].data(shape, legal, one_hot=options.get("action_space") == "one-hot")
    return [data.copy().set("priority_weight", torch.rand(shape)), data]


def with_priorities(loss, data):
    loss(written := data.copy())
    return results(loss, data) | dict(written.select("td_error", strict=False))


def first_five():
    return torch.arange(8) < 5


@every_case
def test_nothing_masked_equals_stock(name, options):
    ours, theirs = twins(partial(build, name, **options | AUTOMATIC.get(name, {})))
    for data in batches(name, options, (6, 3), legal=1):
        assert_same(with_priorities(ours, data), with_priorities(theirs, data))


@every_case
def test_padded_equals_stock_on_the_valid_rows(name, options):
    ours, theirs = twins(partial(build, name, **options))
    for data in batches(name, options):
        found = with_priorities(ours, padded(data, first_five()))
        assert_same(at(first_five(), found), with_priorities(theirs, data[:5]))


@every_case
def test_poison_changes_nothing(name, options):
    loss = build(name, safe, **options | AUTOMATIC.get(name, {}))
    each = [padded(data, first_five()) for data in batches(name, options)]
    for data in each:
        assert_ignores_poison(loss, data, first_five())
        assert_no_nan_in_backward(loss, data, first_five())
    if "PPO" not in name or not options:  # the audit would take a minute over all of PPO's
        for data in each if name == "A2CLoss" else each[:1]:
            assert_no_leak(loss, data.set("steps_to_next_obs", torch.ones(8, 1)), MASK)


@pytest.mark.parametrize("name", OPTIONS)
def test_every_constructor_argument_is_covered(name):
    tested = {key for options in [*OPTIONS[name], AUTOMATIC.get(name, {})] for key in options}
    arguments = inspect.signature(getattr(stock, name).__init__).parameters
    arguments = {key for key in arguments if not key.endswith("_network")} - {"self", "kwargs"}
    assert arguments <= tested | TESTED_ELSEWHERE | REFUSED_BY_STOCK
