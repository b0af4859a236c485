"""Choosing by Q-values, and their distributions."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._checks import assert_async
from ._mask import Mask


def best_legal(q: Tensor, legal: Tensor | None) -> Tensor:
    """The index of the first best legal action along the last dimension; 0 if there is none."""
    if legal is None:
        return q.argmax(-1)
    # The clamp keeps a legal value of -inf above the illegal ones.
    return Mask(legal).clear(q.clamp_min(torch.finfo(q.dtype).min), -math.inf).argmax(-1)


def project(probs: Tensor, values: Tensor, support: Tensor) -> Tensor:
    """Share each of `[..., atoms]` masses at `values` between its two nearest atoms.

    This is the projection of C51 (Bellemare et al. 2017). `support` rises, in steps of any size.
    """
    assert_async(support.diff() > 0, "`support` must rise from atom to atom. Sort it.")
    values = values.clamp(support[0], support[-1])
    below = torch.bucketize(values, support[1:-1])
    low, high = support[below], support[below + 1]
    raised = probs * (values - low) / (high - low)
    lowered = torch.zeros_like(raised).scatter_add(-1, below, probs - raised)
    return lowered.scatter_add(-1, below + 1, raised)


def in_empty_heads(legal: Tensor, sizes: list[int]) -> Tensor:
    """The actions, of flat heads of these sizes, whose head has no legal one."""
    heads = legal.split(sizes, -1)
    return torch.cat([~head.any(-1, keepdim=True).expand_as(head) for head in heads], -1)
