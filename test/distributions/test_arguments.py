"""A mask that is missing is told from one that was left out."""

import warnings
from functools import partial

import pytest
import torch

import torchrl_safe as safe
from builders.batches import state
from builders.networks import masked_actor

SINGLE = [safe.MaskedCategorical, safe.MaskedOneHotCategorical]
EVERY = [
    *SINGLE,
    partial(safe.MaskedMultiCategorical, nvec=[1, 2]),
    partial(safe.MaskedSubset, k=2),
]

pytestmark = pytest.mark.filterwarnings("error:`mask`")


@pytest.mark.parametrize("cls", EVERY)
def test_only_an_explicit_none_warns(cls):
    logits = torch.tensor([0.0, 1, 2])
    expected = cls(logits).mode
    with pytest.warns(UserWarning, match="every action is legal"):
        assert cls(logits, mask=None).mode.equal(expected)


@pytest.mark.parametrize("cls", SINGLE)
def test_none_is_harmless_beside_the_other_argument(cls):
    logits = torch.zeros(3)
    assert cls(logits, mask=None, indices=torch.tensor([2])).num_legal == 1
    assert cls(logits, mask=torch.tensor([0, 1, 1]), indices=None).num_legal == 2
    with pytest.warns(UserWarning, match="`indices`"):
        cls(logits, indices=None)


def test_an_actor_whose_mask_has_another_name_warns_once():
    actor, data = masked_actor(safe), state((3,)).rename_key_("action_mask", "action_masks")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            actor(data)
    assert sum("`in_keys`" in str(each.message) for each in caught) == 1


def test_none_does_not_break_a_compiled_graph():
    def mode(logits):
        return safe.MaskedCategorical(logits, mask=None).mode

    assert torch.compile(mode, fullgraph=True, backend="eager")(torch.arange(3.0)) == 2
