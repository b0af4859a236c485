"""Acting on Q-values, and our Q-learning losses on top of it."""

import copy
import inspect
import io

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Categorical

import torchrl_safe as safe
from builders.batches import action_mask, q_batch, state
from builders.networks import mlp
from builders.q_learning import build_dqn
from support import (
    ACTIONS,
    FEATURES,
    FLOATS,
    INF,
    NAN,
    assert_same,
    close,
    results,
    since,
    stock,
    twins,
)

MASKED = {"action_mask_key": "action_mask"}
SPACES = ["categorical", "one-hot"]


def choose(module, values, mask):
    values, mask = torch.as_tensor(values), torch.as_tensor(mask)
    return module(TensorDict(action_value=values, action_mask=mask, batch_size=len(values)))


def index(action, space):
    if space == "one-hot":
        assert (action.sum(-1) == 1).all()
    return (action.argmax(-1) if space == "one-hot" else action).tolist()


def atoms_net():
    return nn.Sequential(mlp(3 * ACTIONS), nn.Unflatten(-1, (3, ACTIONS)))


@pytest.mark.parametrize("space", [*SPACES, "mult-one-hot"])
@pytest.mark.parametrize("options", [{}, MASKED])
def test_the_module_equals_stock(space, options, device):
    values, mask = torch.randn(9, 6), torch.cat([action_mask(9, 2), action_mask(9, 4)], -1)
    modules = twins(lambda library: library.QValueModule(space, var_nums=[2, 4], **options))
    ours, theirs = (choose(module, values, mask).to_dict() for module in modules)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int8, torch.float32])
def test_the_choice_is_legal_whatever_the_values(space, dtype, mask_dtype, device):
    least = torch.finfo(dtype).min
    values = [[0, -INF, -INF], [0, 0, least], [NAN, INF, 1], [2, 2, 2], [NAN, 1, 2], [5, 1, NAN]]
    mask = [[0, 1, 1], [0, 0, 1], [0, 0, 3], [0, 1, 1], [0, 0, 0], [0, 1, 1]]
    out = choose(
        safe.QValueModule(space, **MASKED),
        torch.tensor(values, dtype=dtype),
        torch.tensor(mask).to(mask_dtype),
    )
    assert index(out["action"], space) == [1, 2, 2, 1, 0, 2]
    assert out["chosen_action_value"][:5, 0].tolist() == [-INF, least, 1, 2, 0]
    assert out["chosen_action_value"][5].isnan()


@since(13)
def test_the_action_takes_the_shape_of_its_spec():
    actor = safe.QValueActor(
        mlp(ACTIONS), spec=Categorical(ACTIONS, (1,)), strict_shape="auto", **MASKED
    )
    assert actor(state((7,)))["action"].shape == (7, 1)


@pytest.mark.parametrize("space", SPACES)
def test_a_negative_support_does_not_favour_illegal_actions(space, device):
    module = safe.DistributionalQValueModule(space, torch.tensor([-3.0, -2, -1]), **MASKED)
    probs = torch.tensor([[NAN, 0.8, 0.1], [NAN, 0.1, 0.1], [NAN, 0.1, 0.8]]).expand(3, 3, 3)
    mask = torch.tensor([[0, 1, 1], [0, 1, 0], [0, 0, 0]], dtype=torch.int8)
    for each in (mask, mask.unsqueeze(1)):
        assert index(choose(module, probs.log(), each)["action"], space) == [2, 1, 0]


@pytest.mark.parametrize("space", SPACES)
def test_the_distributional_actor_equals_stock_with_nothing_masked(space):
    def build(library):
        options = MASKED if library is safe else {}
        support = torch.tensor([-1.0, 0, 2])
        return library.DistributionalQValueActor(
            atoms_net(), support, action_space=space, **options
        )

    (ours, theirs), data = twins(build), state((9,), legal=1)
    torch.testing.assert_close(ours(data.copy()).to_dict(), theirs(data.copy()).to_dict())
    assert ours.out_keys == theirs.out_keys
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())


def test_an_illegal_actions_logits_get_no_gradient():
    actor = safe.DistributionalQValueActor(
        nn.Identity(), torch.arange(2.0), action_space="categorical", **MASKED
    )
    logits = torch.tensor([[0.0, NAN], [0.0, INF]], requires_grad=True)
    out = actor(TensorDict(observation=logits, action_mask=torch.tensor([1, 0])))
    out["action_value"][0, 0].backward()
    close(logits.grad, [[0.5, 0], [-0.5, 0]])


@pytest.mark.parametrize("name", ["QValueActor", "DistributionalQValueActor"])
def test_an_actor_keeps_its_signature_and_survives_a_copy(name):
    ours, theirs = (inspect.signature(getattr(x, name).__init__) for x in (safe, stock))
    assert ours == theirs
    parts = (mlp(ACTIONS),) if name == "QValueActor" else (atoms_net(), torch.arange(3.0))
    actor, data = getattr(safe, name)(*parts, action_space="categorical", **MASKED), state((9,))
    torch.save(actor, file := io.BytesIO())
    assert b"_q_values" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = actor(data.copy())["action"]
    for twin in (copy.deepcopy(actor), loaded):
        outputs = twin(observation=data["observation"], action_mask=data["action_mask"].char())
        assert torch.equal(outputs[twin.out_keys.index("action")], expected)


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("double_dqn", [False, True])
@pytest.mark.parametrize("are_tied", [False, True])
def test_dqn_finds_the_mask_through_our_actor(space, double_dqn, are_tied, float64):
    def build(library):
        net = nn.Linear(FEATURES, ACTIONS)
        actor = library.QValueActor(net, action_space=space, **MASKED)
        loss = build_dqn(safe, actor, space, double_dqn=double_dqn)
        if are_tied:
            for params in (loss.value_network_params, loss.target_value_network_params):
                params.data.apply_(torch.ones_like)
        return loss

    (ours, theirs), data = twins(build), q_batch(one_hot=space == "one-hot")
    data["next", "action_mask"][0] = False
    assert_same(results(ours, data), results(theirs, data))


def test_bad_input_is_named():
    module = safe.QValueModule("categorical", **MASKED)
    with pytest.raises(ValueError, match=r"`action mask` has shape \(2, 4\)"):
        choose(module, torch.zeros(2, 3), torch.ones(2, 4))
    with pytest.raises(RuntimeError, match="negative"):
        choose(module, torch.zeros(2, 3), -torch.ones(2, 3))
    with pytest.raises(KeyError, match="action_mask"):
        module(TensorDict(action_value=torch.zeros(3)))
    module = safe.DistributionalQValueModule("categorical", torch.arange(5.0), **MASKED)
    with pytest.raises(ValueError, match="atoms, actions"):
        choose(module, torch.zeros(2, 3, 5), torch.ones(2, 3))
    with pytest.raises(RuntimeError, match="log_softmax"):
        choose(module, torch.ones(2, 5, 3), torch.ones(2, 3))
