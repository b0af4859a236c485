"""Epsilon-greedy exploration draws what TorchRL's does, and action 0 where nothing is legal."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Categorical, OneHot
from torchrl.envs import ExplorationType, set_exploration_type

import torchrl_safe as safe
from builders.batches import action_mask
from support import ACTIONS, stock

pytestmark = pytest.mark.usefixtures("device")

AGENTS = 3
KEYS = {"action_key": ("agents", "action"), "action_mask_key": ("agents", "action_mask")}


def explore(library, kind, mask, greedy=1, **options):
    spec = Categorical(ACTIONS, (AGENTS,)) if kind is Categorical else OneHot(4, (AGENTS, ACTIONS))
    module = library.EGreedyModule(spec, **{"eps_init": 0.5} | KEYS | options)
    action = torch.full(mask.shape[:-1], greedy)
    action = action if kind is Categorical else torch.nn.functional.one_hot(action, ACTIONS)
    agents = TensorDict({"action": action, "action_mask": mask}, mask.shape[:-1])
    torch.manual_seed(3)
    out = module(TensorDict({"agents": agents}, mask.shape[:1]))
    assert out["agents", "action_mask"] is mask
    return out["agents", "action"]


@pytest.mark.parametrize("kind", [Categorical, OneHot])
@pytest.mark.parametrize("options", [{}, {"action_mask_key": None}], ids=str)
def test_equals_stock_while_every_row_has_a_legal_action(kind, options):
    mask = action_mask(200, AGENTS, ACTIONS)
    ours, theirs = (explore(library, kind, mask, **options) for library in (safe, stock))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("kind", [Categorical, OneHot])
@pytest.mark.parametrize("mode", [ExplorationType.RANDOM, ExplorationType.DETERMINISTIC])
def test_a_row_with_no_legal_action_gets_action_0(kind, mode):
    mask = action_mask(50, AGENTS, ACTIONS)
    mask[:, 1] = False
    with set_exploration_type(mode):
        found = explore(safe, kind, mask)[:, 1]
    assert (found == (0 if kind is Categorical else torch.eye(ACTIONS)[0])).all()


def test_draws_are_uniform_over_the_legal_actions():
    mask = torch.tensor([2.0, 0, 0.1, 1]).expand(4000, AGENTS, ACTIONS)
    counts = explore(safe, Categorical, mask, eps_init=1.0).flatten().bincount()
    assert counts[1] == 0
    assert (counts[[0, 2, 3]] - 4000).abs().max() < 4 * (12000 * 2 / 9) ** 0.5


def test_the_mask_is_needed_only_to_explore():
    module = safe.EGreedyModule(Categorical(ACTIONS), action_mask_key="legal")
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert module(TensorDict(action=[2], batch_size=1))["action"].tolist() == [2]
    with pytest.raises(KeyError, match="legal"):
        module(TensorDict(action=[2], batch_size=1))


def test_a_module_on_another_device_than_its_data_refuses():
    module = safe.EGreedyModule(Categorical(ACTIONS), action_mask_key="legal", device="cpu")
    with torch.device("meta"):
        data = TensorDict(action=torch.zeros(2).long(), legal=torch.ones(2, ACTIONS), batch_size=2)
    with pytest.raises(RuntimeError, match="is on cpu, but the action is on meta"):
        module(data)
