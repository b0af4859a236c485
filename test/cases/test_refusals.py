"""A call that could only give a wrong number raises, and names what settles it."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

import torchrl_safe as safe
from cases.builders import REFUSED, actor, linear, q_critic, transitions, with_targets
from pipelines.games import ACTIONS, FEATURES
from support import since


def test_an_actor_whose_mask_key_is_misspelt_is_refused():
    in_keys = {"logits": "logits", "mask": "actoin_mask"}
    policy = actor(linear(ACTIONS, "logits"), safe.MaskedCategorical, in_keys)
    with pytest.raises(REFUSED, match="mask"):
        policy(transitions(4).set("action_mask", torch.ones(4, ACTIONS, dtype=torch.bool)))


@since(14)
def test_a_pad_mask_that_is_missing_is_refused():
    loss = safe.BCLoss(TensorDictModule(nn.Linear(FEATURES, 2), ["observation"], ["action"]))
    loss.set_keys(pad_mask="is_pad")
    with pytest.raises(REFUSED, match="pad_mask"):
        loss(transitions(4, is_continuous=True))


@pytest.mark.parametrize(("name", "options"), [("DDPGLoss", {}), ("TD3Loss", {"bounds": (0, 1)})])
def test_an_actor_that_could_get_no_gradient_is_refused(name, options):
    in_keys = {"logits": "logits", "mask": "action_mask"}
    policy = actor(linear(ACTIONS, "logits"), safe.MaskedOneHotCategorical, in_keys)
    data = transitions(4).set("action", torch.eye(ACTIONS)[[0, 1, 2, 0]])
    data["action_mask"] = data["next", "action_mask"] = torch.ones(4, ACTIONS, dtype=torch.bool)
    with pytest.raises(REFUSED, match="actor"):
        with_targets(getattr(safe, name)(policy, q_critic(actions=ACTIONS), **options))(data)


def test_a_table_of_masks_for_flat_logits_is_refused_naming_the_cure():
    """`GymWrapper` gives `MultiDiscrete([4, 4])` a mask for each pair of choices."""
    with pytest.raises(ValueError, match=r"flatten\(-2\)"):
        safe.MaskedCategorical(torch.zeros(5, 16), mask=torch.ones(5, 4, 4, dtype=torch.bool))
