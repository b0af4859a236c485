"""A mask that is missing is told from one that was left out."""

from functools import partial

import pytest
import torch

import torchrl_safe as safe

SINGLE = [safe.MaskedCategorical, safe.MaskedOneHotCategorical]
EVERY = [
    *SINGLE,
    partial(safe.MaskedMultiCategorical, nvec=[1, 2]),
    partial(safe.MaskedSubset, k=2),
]


@pytest.mark.parametrize("cls", EVERY)
def test_only_an_explicit_none_is_refused(cls):
    logits = torch.tensor([0.0, 1, 2])
    assert cls(logits).mode.equal(cls(logits, mask=torch.ones(3)).mode)
    with pytest.raises(ValueError, match=r"`mask`.*`in_keys`"):
        cls(logits, mask=None)


@pytest.mark.parametrize("cls", SINGLE)
def test_none_is_harmless_beside_the_other_argument(cls):
    logits = torch.zeros(3)
    assert cls(logits, mask=None, indices=torch.tensor([2])).num_legal == 1
    assert cls(logits, mask=torch.tensor([0, 1, 1]), indices=None).num_legal == 2
    with pytest.raises(ValueError, match="`indices`"):
        cls(logits, indices=None)


@pytest.mark.parametrize(
    ("cls", "logits"),
    [
        *[(cls, 16) for cls in (*SINGLE, partial(safe.MaskedSubset, k=2))],
        (partial(safe.MaskedMultiCategorical, nvec=[4, 4]), 8),
    ],
)
def test_a_table_of_masks_is_refused_naming_the_cure(cls, logits):
    with pytest.raises(ValueError, match=r"16 logits and mask.flatten\(-2\).*\(4, 4\)"):
        cls(torch.zeros(5, logits), mask=torch.ones(5, 4, 4))


def test_the_cure_for_a_table_chooses_a_legal_combination():
    table = torch.zeros(2, 3, 4, dtype=torch.bool)
    table[1, 0, 2] = True
    with pytest.raises(ValueError, match=r"mask.flatten\(-3\).*\(2, 3, 4\)"):
        safe.MaskedCategorical(torch.zeros(24), mask=table)
    action = safe.MaskedCategorical(torch.zeros(24), mask=table.flatten(-3)).sample()
    assert torch.unravel_index(action, (2, 3, 4)) == (1, 0, 2)
