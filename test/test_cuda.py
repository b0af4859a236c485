"""Training as it is done on a GPU. Without one the CPU stands in, and no graph is captured."""

import contextlib
from unittest import mock

import pytest
import torch
from tensordict.nn import CudaGraphModule
from torch.utils._pytree import SUPPORTED_NODES

import torchrl_safe as safe
from builders.batches import action_mask, batch, state
from builders.networks import masked_actor, mlp, reads
from builders.q_learning import build_sac
from support import ACTIONS, NAN, padded, stock

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:This module is instantiated on a machine without CUDA"),
    pytest.mark.parametrize("where", ["cuda" if torch.cuda.is_available() else "cpu"]),
]
each_loss = pytest.mark.parametrize("name", ["DiscreteSACLoss", "ClipPPOLoss", "KLPENPPOLoss"])
UPDATES, WARMUP = 6, 3


class Learner:
    """Only the networks are moved: not the loss, the estimator or the default device."""

    def __init__(self, library, name, where):
        actor, self.estimator, self.targets = masked_actor(library).to(where), None, None
        if name == "DiscreteSACLoss":
            critic = reads(mlp(ACTIONS), "observation", "action_value").to(where)
            self.loss = build_sac(library, actor, critic)
            self.targets = stock.SoftUpdate(self.loss, eps=0.9)
        else:
            critic = reads(mlp(1), "observation", "state_value").to(where)
            self.estimator = library.GAE(gamma=0.9, lmbda=0.8, value_network=critic)
            self.loss = getattr(library, name)(actor, critic, normalize_advantage=True)
        self.optimizer = torch.optim.Adam(self.loss.parameters(), 0.01, capturable=where == "cuda")

    def update(self, data):
        data = self.estimator(data.copy()) if self.estimator else data.copy()
        out = self.loss(data)
        losses = out.select(*(key for key in sorted(out.keys()) if key.startswith("loss_")))
        self.optimizer.zero_grad()
        sum(losses.values()).backward()
        self.optimizer.step()
        if self.targets:
            self.targets.step()
        return losses.detach()

    def outcome(self, losses):
        return [dict(each.items()) for each in losses], dict(self.loss.named_parameters())


def prepare(name, where):
    """Our learner, its batches with a row of NaN, and what TorchRL makes of the rest on the CPU."""
    torch.manual_seed(0)
    ours, theirs = Learner(safe, name, where), Learner(stock, name, "cpu")
    ours.loss.load_state_dict(theirs.loss.state_dict())
    actor = theirs.loss.actor_network
    batches = [batch(actor, (4, 5)).exclude("state_value") for _ in range(UPDATES)]
    expected = theirs.outcome([theirs.update(data[:3].clone()) for data in batches])
    for data in batches:
        for key in ("observation", ("next", "observation"), ("next", "reward")):
            data[key][3] = NAN
    keep = (torch.arange(4) < 3).unsqueeze(-1).repeat(1, 5)
    return ours, [padded(data, keep).to(where) for data in batches], expected


def assert_agrees(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-7, check_device=False)


@contextlib.contextmanager
def never_waiting(where):
    with contextlib.ExitStack() as undo:
        if where == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            undo.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


@pytest.fixture(autouse=True)
def keep_pytrees():
    """tensordict 0.11's `CudaGraphModule` unregisters its classes, for the later tests too."""
    with mock.patch.dict(SUPPORTED_NODES):
        yield


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@each_loss
def test_networks_on_the_device_while_the_default_is_the_cpu(name, where):
    ours, (first, *rest), expected = prepare(name, where)
    losses = [ours.update(first)]  # it may move constants to the device
    with never_waiting(where):
        losses += [ours.update(data) for data in rest]
    assert_agrees(ours.outcome(losses), expected)


@each_loss
def test_a_whole_update_replays_from_a_graph(name, where):
    ours, batches, expected = prepare(name, where)
    update = CudaGraphModule(ours.update, WARMUP, in_keys=[], out_keys=[])
    assert_agrees(ours.outcome([update(data) for data in batches]), expected)
    assert hasattr(update, "graph") == (where == "cuda")


def test_a_policy_in_a_graph_draws_anew_and_follows_each_mask(where):
    policy = CudaGraphModule(masked_actor(safe).requires_grad_(False).to(where), WARMUP)
    states = [state((200,)).to(where) for _ in range(UPDATES)]
    states.append(states[-1])
    actions = [policy(each.clone())["action"] for each in states]
    for each, action in zip(states, actions, strict=True):
        assert each["action_mask"].gather(-1, action.unsqueeze(-1)).all()
    assert not torch.equal(*actions[-2:])


@each_loss
@pytest.mark.usefixtures("deterministic")
def test_updates_repeat_under_deterministic_algorithms(name, where):
    outcomes = []
    for _ in range(2):
        ours, batches, expected = prepare(name, where)
        outcomes.append(ours.outcome([ours.update(data) for data in batches]))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert_agrees(outcomes[0], expected)


@pytest.mark.usefixtures("deterministic")
def test_sampling_and_scattered_sums_repeat_under_deterministic_algorithms(where):
    def compute():
        torch.manual_seed(0)
        x = torch.randn(500, 40, dtype=torch.float32).to(where).requires_grad_()
        mask, ids = action_mask(500, 40).to(where), torch.randint(3, (500,)).to(where)
        dist = safe.MaskedCategorical(x, mask=mask)
        found = [
            dist.log_prob(dist.sample((8,))),
            safe.group_advantages(x[:, 0], ids, mask[:, 0]),
            *safe.token_log_probs(x, ids, mask[:, 0], with_entropy=True),
            safe.token_log_probs_from_hidden(x, x[:30], ids, mask[:, 0]),
        ]
        return [*found, *torch.autograd.grad(sum(each.square().sum() for each in found), x)]

    torch.testing.assert_close(compute(), compute(), rtol=0, atol=0)
