"""DQN against stock TorchRL, and against values worked out by hand."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential, set_skip_existing
from torch import nn
from torchrl.envs.transforms import MultiStepTransform
from torchrl.objectives import ValueEstimators

import torchrl_safe as safe
from builders.batches import q_batch
from builders.networks import mlp, q_network, reads
from builders.q_learning import DQN_OPTIONS as OPTIONS
from builders.q_learning import build_dqn as build
from builders.q_learning import transitions
from support import ACTIONS, FEATURES, MASK, NAN, assert_same, close, padded, results, stock, twins
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device", "float64")

KEEP = [True] * 5 + [False] * 3
every_option = pytest.mark.parametrize("options", OPTIONS, ids=str)


def pair(**options):
    return twins(lambda library: build(library, **options))


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("double_dqn", [False, True])
@pytest.mark.parametrize(
    ("empty", "expected", "slope"),
    [(None, 12.25, -7), (("next", "action_mask"), 1, -2), ("action_mask", 0, 0)],
)
def test_a_state_with_no_legal_action(empty, expected, slope, double_dqn, one_hot):
    table = nn.Embedding.from_pretrained(torch.tensor([[1.0, 2, 3], [5, 100, 4]]), freeze=False)
    # Both networks then choose action 0 in the next state, which is worth 5.
    network = q_network(reads(table, "observation", "action_value"), one_hot)
    space = "one-hot" if one_hot else "categorical"
    loss = safe.DQNLoss(network, action_space=space, double_dqn=double_dqn)
    stock.SoftUpdate(loss, eps=0.5)
    loss.make_value_estimator(gamma=0.5)
    mask = [[True, False, True]]
    ends = {"reward": [[2.0]], "done": [[True]], "terminated": [[False]]}
    later = {"observation": [1], "action_mask": mask, **ends}
    action = [[1, 0, 0]] if one_hot else [0]
    data = TensorDict({"observation": [0], "action_mask": mask, "action": action, "next": later}, 1)
    if empty:
        data[empty][:] = False
    found = loss(data)["loss"]
    close(found, expected)
    close(torch.autograd.grad(found, table.weight)[0], [[slope, 0, 0], [0, 0, 0]])


@every_option
def test_a_nan_in_a_state_with_no_legal_action_is_harmless(options):
    loss, data = build(safe, **options), transitions(options)
    data["action_mask"][0] = data["next", "action_mask"][1] = False
    expected = results(loss, data)
    data["observation"][0] = data["next", "observation"][1] = NAN
    assert_same(results(loss, data), expected, tol=0)
    data["observation"][1] = NAN
    assert loss(data)["loss"].sum().isnan()


@pytest.mark.parametrize("options", OPTIONS[:4], ids=str)
def test_illegal_q_values_are_never_read(options):
    def with_poison(poison):
        torch.manual_seed(1)
        spoil = stock.SafeModule(
            lambda q, mask: q.where(mask, poison), ["q", "action_mask"], ["action_value"]
        )
        net = TensorDictSequential(reads(mlp(ACTIONS), "observation", "q"), spoil)
        return build(safe, q_network(net, "action_space" in options), **options)

    data = transitions(options)
    data["action_mask"][0] = data["next", "action_mask"][1] = False
    assert_same(results(with_poison(NAN), data), results(with_poison(0.0), data), tol=0)


def test_n_step_returns_from_torchrls_transform():
    ours, theirs = pair()
    data = MultiStepTransform(n_steps=3, gamma=0.9).inv(q_batch((11,)).refine_names("time"))
    assert data["steps_to_next_obs"].max() == 3
    assert_same(results(ours, padded(data, KEEP)), results(theirs, data[:5]))


@pytest.mark.parametrize("estimator", ["TD1", "TDLambda", "instance"])
def test_value_estimators(estimator):
    ours, theirs = pair()
    for loss in (ours, theirs):
        instance = stock.TDLambdaEstimator(gamma=0.8, lmbda=0.5, value_network=loss.value_network)
        instance.set_keys(value="chosen_action_value")
        loss.make_value_estimator(
            instance if estimator == "instance" else ValueEstimators[estimator]
        )
    data = q_batch()
    assert_same(results(ours, padded(data, KEEP)), results(theirs, data[:5]), tol=1e-6)
    assert_no_leak(ours, padded(data, KEEP), MASK)


@pytest.mark.parametrize("double_dqn", [False, True])
def test_a_recurrent_network(double_dqn):
    def recurrent(library):
        gru = stock.GRUModule(FEATURES, 6, in_key="observation", out_key="features")
        net = TensorDictSequential(gru, reads(nn.Linear(6, ACTIONS), "features", "action_value"))
        return build(library, q_network(net), double_dqn=double_dqn)

    ours, theirs = twins(recurrent)
    data = q_batch((2, 8))
    for step in (data, data["next"]):
        step["is_init"] = data["next", "done"].roll(1, 1)
        step["recurrent_state"] = torch.zeros(2, 8, 1, 6)
    assert_same(results(ours, data), results(theirs, data))
    assert_same(results(ours, padded(data, [KEEP] * 2)), results(theirs, data[:, :5]))
    assert_no_leak(ours, padded(data, [KEEP] * 2), MASK)


def test_a_plain_module_and_a_q_value_actor_whose_state_dicts_load():
    def actor(library):
        keys = {"action_space": "categorical", "action_mask_key": "action_mask"}
        return build(library, stock.QValueActor(mlp(ACTIONS), **keys))

    data = q_batch()
    for ours, theirs in (twins(actor), twins(lambda library: build(library, mlp(ACTIONS)))):
        assert_same(results(ours, padded(data, KEEP)), results(theirs, data[:5]))
    for libraries in ((safe, stock), (stock, safe)):
        source, target = map(actor, libraries)
        target.load_state_dict(source.state_dict(), strict=True)
        assert_same(results(target, data), results(source, data))


def test_keyword_tensors_and_an_integer_action_mask():
    ours, theirs = pair()
    data = q_batch()
    flat = data.select(*theirs.in_keys).flatten_keys("_")
    torch.testing.assert_close(ours(**flat), theirs(**flat))
    expected = results(theirs, data)
    for step in (data, data["next"]):
        step["action_mask"] = step["action_mask"].to(torch.int8)
    assert_same(results(ours, data), expected)


def test_an_illegal_action_that_counts_is_named(device):
    if device.type == "cuda":
        pytest.skip("a failed assertion ends the CUDA context")
    data = q_batch()
    data["action_mask"][0] = torch.arange(ACTIONS) != data["action"][0]
    with pytest.raises(RuntimeError, match="illegal under its own mask"):
        build(safe)(data)


@pytest.mark.parametrize("layer", [nn.Tanh, nn.Softplus])
@pytest.mark.parametrize("double_dqn", [False, True])
def test_a_plain_mlp_and_another_network_equal_stock(layer, double_dqn):
    def make(library):
        net = reads(mlp(ACTIONS).insert(1, layer()), "observation", "action_value")
        return build(library, q_network(net), double_dqn=double_dqn)

    (ours, theirs), data = twins(make), q_batch()
    assert_same(results(ours, padded(data, KEEP)), results(theirs, data[:5]))


@pytest.mark.parametrize("double_dqn", [False, True])
def test_tied_one_hot_actions_are_worth_one_of_them(double_dqn):
    """Stock adds them up, and in half precision ties are common."""
    table = nn.Embedding.from_pretrained(torch.full((1, ACTIONS), 3.0), freeze=False)
    network = q_network(reads(table, "observation", "action_value"), one_hot=True)
    loss = safe.DQNLoss(network, action_space="one-hot", double_dqn=double_dqn, reduction="none")
    stock.SoftUpdate(loss, eps=0.5)
    data = q_batch(one_hot=True)
    data["observation"] = data["next", "observation"] = torch.zeros(8, dtype=torch.long)
    target = data["next", "reward"] + 0.99 * 3 * ~data["next", "terminated"]
    close(loss(data)["loss"], (3 - target.squeeze(-1)) ** 2)


def test_a_nested_key_written_as_a_list_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match="write a nested key as a tuple"):
        build(safe, loss_mask_key=list(MASK))(padded(q_batch(), KEEP))


def test_a_network_that_is_told_to_skip_what_exists_does_so():
    (ours, theirs), data = twins(build), q_batch(legal=1)
    data["next", "action_value"] = torch.randn(8, ACTIONS)
    with set_skip_existing(True):
        assert_same(results(ours, data), results(theirs, data))
