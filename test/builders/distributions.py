"""Distributions with several heads."""

import torch

from torchrl_safe import MaskedMultiCategorical

NVEC = (3, 2, 4)


def build(logits, mask=None, uses=None, nvec=NVEC):
    uses = None if uses is None else torch.as_tensor(uses)
    masking = {} if mask is None else {"mask": mask}
    return MaskedMultiCategorical(logits, nvec=nvec, uses=uses, **masking)
