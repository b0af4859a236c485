"""The recipes of docs/trainers.md keep padding away from the weights."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from support import MASK, NAN, needs_new

pytestmark = [needs_new, pytest.mark.filterwarnings("ignore:.*experimental/prototype")]
PAGE = (Path(__file__).parents[1] / "docs/trainers.md").read_text("utf-8")
PPO, SAC, HYDRA = re.findall(r"```python\n(.*?)trainer.train\(\)", PAGE, re.S)


def train(recipe, change=lambda data: data):
    """The weights after a seeded run, in which `change` gets each collected batch."""
    torch.manual_seed(0)
    exec(recipe, names := {})
    trainer, parameters = names["trainer"], list(names["loss"].parameters())
    start = parameters_to_vector(parameters)
    trainer.collector.set_seed(0)
    trainer.collector.reset()
    trainer.register_op("batch_process", change)
    trainer.train()
    weights = parameters_to_vector(parameters)
    assert weights.isfinite().all()
    assert not torch.equal(weights, start)
    return weights


def padded_reward(value):
    def change(data):
        data["next", "reward"][~data[MASK]] = value
        return data

    return change


@pytest.mark.parametrize("recipe", [PPO, HYDRA], ids=["python", "hydra"])
def test_a_padded_reward_changes_the_weights_only_under_the_trainers_own_gae(recipe):
    if recipe is HYDRA:
        pytest.importorskip("hydra")
    weights = train(recipe)
    assert torch.equal(train(recipe, padded_reward(100)), weights)
    assert torch.equal(train(recipe, padded_reward(NAN)), weights)

    own_gae, removed = re.subn(r"    gae=.*\n", "", recipe)
    assert removed == 1
    assert not torch.equal(train(own_gae, padded_reward(100)), train(own_gae))


def test_sac_trains_with_an_action_mask_and_reads_no_padding():
    def pad_with(value):
        def change(data):
            assert not data["action_mask"].all()
            assert data["action_mask"].gather(-1, data["action"][:, None]).all()
            return padded_reward(value)(data.set(MASK, torch.arange(len(data)) < 50))

        return change

    assert torch.equal(train(SAC, pad_with(NAN)), train(SAC, pad_with(0)))
