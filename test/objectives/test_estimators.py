"""GAE and the TD estimators: padding anywhere leaves each valid stretch as TorchRL computes it."""

import inspect

import pytest
import torch
from torchrl.objectives import ValueEstimators

import torchrl_safe as safe
from builders.batches import outcome, state
from builders.networks import masked_actor, mlp, reads
from support import MASK, NAN, VERSION, close, needs_new, padded, since, stock, twins
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device", "float64")

KEEP = [
    [1, 1, 1, 1, 0, 0, 0, 0],
    [0, 0, 0, 1, 1, 1, 1, 1],
    [1, 1, 0, 1, 1, 0, 0, 1],
    [0, 0, 0, 0, 0, 0, 0, 0],
]
STRETCHES = [
    (0, slice(0, 4)),
    (1, slice(3, 8)),
    (2, slice(0, 2)),
    (2, slice(3, 5)),
    (2, slice(7, 8)),
]
OUTPUTS = ("advantage", "value_target", "state_value", ("next", "state_value"))
OPTIONS = [
    {},
    {"vectorized": True},
    {"shifted": True},
    {"differentiable": True, "deactivate_vmap": True},
    {"auto_reset_env": True},
    {"skip_existing": False, "time_dim": -1},
]
if VERSION >= 13:
    OPTIONS += [{"value_chunk_size": 3}, {"num_chunks": 2, "value_chunk_dim": -1}]
every_option = pytest.mark.parametrize("options", OPTIONS, ids=str)


def rollout(shape=(4, 8), truncates=True):
    data = state(shape).set("next", state(shape).update(outcome(shape))).exclude("action_mask")
    if not truncates:
        data["next", "done"] = data["next", "terminated"].clone()
    return data.set(("next", "truncated"), data["next", "done"] & ~data["next", "terminated"])


def gaes(name="GAE", **options):
    def build(library):
        critic = reads(mlp(1), "observation", "state_value")
        return getattr(library, name)(gamma=0.9, lmbda=0.8, value_network=critic, **options)

    return twins(build)


def assert_stretches_match(ours, theirs, data, keys=OUTPUTS):
    found = ours(padded(data, KEEP))
    for row, steps in STRETCHES:
        expected = theirs(data[row, steps].clone())
        for key in keys:
            close(found[row, steps][key], expected[key])
    for key in keys:
        assert not found[key][~found[MASK]].any()


@every_option
@pytest.mark.parametrize("average_gae", [False, True])
def test_nothing_masked_equals_stock(options, average_gae):
    ours, theirs = gaes(average_gae=average_gae, **options)
    data = rollout(truncates="shifted" not in options)
    found, expected = ours(data.clone()), theirs(data.clone())
    assert set(found.keys(True, True)) == set(expected.keys(True, True))
    for key in OUTPUTS:
        close(found[key], expected[key], 1e-9)


@every_option
def test_padding_anywhere(options):
    is_shifted = "shifted" in options  # there, a terminated step's next value is the next slot's
    data = rollout(truncates=not is_shifted)
    assert_stretches_match(*gaes(**options), data, OUTPUTS[:3] if is_shifted else OUTPUTS)


@every_option
def test_poison_changes_nothing(options):
    ours, _ = gaes(average_gae=True, **options)
    assert_no_leak(ours, padded(rollout(), KEEP), MASK)


def test_every_constructor_argument_is_covered():
    tested = {key for options in OPTIONS for key in options}
    tested |= {"gamma", "lmbda", "value_network", "average_gae", "group_key", "shifted_budget"}
    others = {"self", "device", "num_chunk", "advantage_key", "value_target_key", "value_key"}
    assert inspect.signature(stock.GAE.__init__).parameters.keys() - others <= tested


@pytest.mark.parametrize("shifted", [False, True])
def test_the_last_valid_step_bootstraps_from_its_own_next_observation(shifted):
    ours, _ = gaes(shifted=shifted)
    data = rollout()
    data["next", "terminated"][:] = False
    data["next", "done"] = torch.tensor(KEEP).diff(append=torch.zeros(4, 1)).unsqueeze(-1) < 0
    before = data.clone()
    found = ours(padded(data, KEEP))
    for row, steps in STRETCHES:
        last = data[row, steps.stop - 1]["next"]
        expected = last["reward"] + 0.9 * ours.value_network.module(last["observation"])
        close(found["value_target"][row, steps.stop - 1], expected)
    assert (data == before).all()


def test_average_gae_uses_the_valid_steps():
    data = padded(rollout(), KEEP)
    raw = gaes()[0](data.clone())["advantage"][data[MASK]]
    found = gaes(average_gae=True)[0](data.clone())["advantage"][data[MASK]]
    close(found, (raw - raw.mean()) / raw.std())


def test_given_values_with_a_terminated_nan_and_skipped_steps():
    ours, theirs = twins(lambda lib: lib.GAE(gamma=0.9, lmbda=0.8, value_network=None))
    data = rollout().set("steps_to_next_obs", torch.randint(1, 4, (4, 8, 1)).double())
    data["state_value"], data["next", "state_value"] = torch.randn(2, 4, 8, 1)
    assert_stretches_match(ours, theirs, data, OUTPUTS[:2])
    assert_no_leak(ours, padded(data, KEEP), MASK)
    expected = theirs(data.clone())["advantage"]
    data["next", "state_value"][data["next", "terminated"]] = NAN
    close(ours(data)["advantage"], expected)


def test_a_nan_next_observation_that_counts_shows():
    data = rollout()
    data["next", "terminated"][0, 1], data["next", "observation"][0, 1] = False, NAN
    ours, data = gaes()[0], padded(data, torch.arange(8).expand(4, 8) > 0)
    for found in (ours.value_estimate(data), ours(data)["advantage"], data["value_target"]):
        assert found[0, 1].isnan()
        assert found[0, 0] == 0


@pytest.mark.parametrize("average_rewards", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("TD0", {}), ("TD1", {}), ("TDLambda", {}), ("TDLambda", {"vectorized": False}), ("GAE", {})],
)
def test_the_losses_estimators(kind, options, average_rewards):
    def build(library):
        critic = reads(mlp(1), "observation", "state_value")
        loss = library.ClipPPOLoss(masked_actor(library), critic)
        extra = {} if kind == "GAE" else {"average_rewards": average_rewards}
        loss.make_value_estimator(ValueEstimators[kind], **options, **extra)
        return loss.value_estimator

    ours, theirs = twins(build)
    data = rollout()
    if not average_rewards:
        assert_stretches_match(ours, theirs, data)
    row = padded(data, KEEP)[0].clone()
    if average_rewards and (kind, VERSION) == ("TDLambda", 13):  # which drops its own result
        reward = data["next", "reward"][0, :4]
        reward.copy_((reward - reward.mean()) / reward.std())
    close(ours(row.clone())["advantage"][:4], theirs(data[0, :4].clone())["advantage"])
    close(ours.value_estimate(row.clone())[:4], theirs.value_estimate(data[0, :4].clone()))
    assert_no_leak(ours, padded(data, KEEP), MASK)


def test_time_in_the_first_dimension_and_a_named_mask():
    data = padded(rollout(), KEEP)
    expected = gaes()[0](data.clone())["advantage"]
    critic = gaes()[0].value_network
    ours = safe.GAE(gamma=0.9, lmbda=0.8, value_network=critic, time_dim=0, loss_mask_key="valid")
    found = ours(data.transpose(0, 1).clone().rename_key_(MASK, "valid"))["advantage"]
    close(found.transpose(0, 1), expected)


def test_skip_existing_keeps_stored_values():
    ours, theirs = gaes(skip_existing=True)
    data = rollout()
    data["state_value"], data["next", "state_value"] = torch.randn(2, 4, 8, 1)
    close(ours(data.clone())["advantage"], theirs(data.clone())["advantage"])


@since(13)
@pytest.mark.parametrize("budget", [1, 4])
def test_steps_that_shifted_has_no_room_for(budget):
    ours, theirs = gaes(shifted=True, shifted_budget=budget)
    data = rollout()
    data["next", "terminated"][:] = False
    found, expected = ours(data.clone()), theirs(data.clone())
    assert budget > 1 or not expected["shifted_valid"].all()
    for key in ("advantage", "shifted_valid"):
        close(found[key], expected[key])
    found["shifted_valid"] = torch.zeros_like(found["shifted_valid"])
    close(ours(found)["advantage"], expected["advantage"])


@needs_new
def test_torchrls_valid_key_and_groups():
    ours, theirs = gaes(average_gae=True, group_key="task")
    data = rollout().update(
        {"task": torch.randint(3, (4, 8)).double(), "ok": torch.tensor(KEEP).bool()}
    )
    for estimator in (ours, theirs):
        estimator.set_keys(valid="ok")
    close(ours(data.clone())["advantage"], theirs(data.clone())["advantage"])
    assert_no_leak(ours, data, "ok")
    with pytest.raises(KeyError, match="`valid` entry"):
        ours(data.exclude("ok"))


def test_bad_data():
    ours, _ = gaes()
    with pytest.raises(ValueError, match="time dimension"):
        ours(rollout()[0, 0])
    with pytest.raises(ValueError, match="shape of the values"):
        ours(rollout().set(("next", "reward"), torch.zeros(4, 8)))
    with pytest.raises(KeyError, match="reward"):
        ours(rollout().exclude(("next", "reward")))


@pytest.mark.skipif(VERSION >= 13, reason="this version has them")
@pytest.mark.parametrize("name", ["MultiAgentGAE", "MAPPOLoss", "IPPOLoss"])
def test_classes_that_torchrl_lacks_say_so(name):
    with pytest.raises(NotImplementedError, match=r"needs TorchRL 0\.13"):
        getattr(safe, name)(value_norm=None) if "Loss" in name else getattr(safe, name)(
            agent_dim=-2
        )


def test_value_estimate_looks_up_no_masked_state():
    loss = safe.PPOLoss(masked_actor(safe), reads(torch.nn.Embedding(3, 1), "cell", "state_value"))
    loss.make_value_estimator(ValueEstimators.TD0)
    data = padded(rollout(), KEEP).set(("next", "cell"), torch.randint(3, (4, 8)))
    assert_no_leak(loss.value_estimator.value_estimate, data, MASK)


@needs_new
def test_for_recurrent_keeps_its_checks():
    gru = stock.GRUModule(5, 1, in_key="observation", out_key="state_value")
    with pytest.raises(KeyError, match="requires root and next"):
        safe.GAE.for_recurrent(gamma=0.9, lmbda=0.9, value_network=gru)(rollout())


@pytest.mark.parametrize("shifted", [False, True])
def test_a_terminal_nan_reaches_no_value_and_no_gradient(shifted):
    gae, _ = gaes(differentiable=True, shifted=shifted)
    data = rollout()
    assert data["next", "terminated"].any()

    def outputs(fill):
        later = data["next", "observation"].masked_fill(data["next", "terminated"], fill)
        now = data["observation"].clone().requires_grad_()
        out = gae(data.clone().update({"observation": now, ("next", "observation"): later}))
        return [*(out[key] for key in OUTPUTS), *torch.autograd.grad(out["advantage"].sum(), now)]

    torch.testing.assert_close(outputs(NAN), outputs(0.0), rtol=0, atol=0)


@pytest.mark.parametrize("length", [0, 1, 2, 3, 16, 17, 100])
@pytest.mark.parametrize("name", ["GAE", "TDLambdaEstimator"])
def test_any_length_equals_torchrls_loop_with_its_gradients(name, length):
    options = {"value_network": None, "vectorized": False, "differentiable": True}
    ours, theirs = twins(lambda lib: getattr(lib, name)(gamma=0.9, lmbda=0.8, **options))
    data = rollout((3, length))
    sources = [torch.randn(3, length, 1, requires_grad=True) for _ in range(3)]
    data["state_value"], data["next", "state_value"], data["next", "reward"] = sources
    found = ours(data.copy())["advantage"]
    assert found.shape == (3, length, 1)
    assert found.is_contiguous()
    if length:
        expected = theirs(data.copy())["advantage"]
        grads = [torch.autograd.grad(x.square().sum(), sources) for x in (found, expected)]
        torch.testing.assert_close((found, grads[0]), (expected, grads[1]))


def test_a_nan_that_counts_stays_in_its_episode():
    data = rollout((1, 9))
    data["next", "done"] = data["next", "terminated"] = (torch.arange(9) == 3).view(1, 9, 1)
    data["next", "reward"][0, 6] = NAN
    found = gaes()[0](data)["advantage"].flatten()
    assert found.isnan().tolist() == [False] * 4 + [True] * 3 + [False] * 2


@pytest.mark.parametrize("name", ["GAE", "TD0Estimator", "TD1Estimator", "TDLambdaEstimator"])
def test_the_coefficients_move_to_the_datas_device_once(name, device):
    options = {"lmbda": 0.8} if name in ("GAE", "TDLambdaEstimator") else {}
    estimator = getattr(safe, name)(gamma=0.9, value_network=None, **options).cpu()
    data, target = rollout(), "meta" if device.type == "cpu" else device.type
    data["state_value"], data["next", "state_value"] = torch.randn(2, 4, 8, 1)
    estimator(data.to(target))
    assert [x.device.type for x in estimator.buffers()] == [target] * (1 + len(options))
