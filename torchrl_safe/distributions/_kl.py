"""The KL divergence between masked distributions."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributions import Categorical, register_kl

from ..functional._logits import zero_at_or_below
from ._adapt import as_masked
from ._categorical import MaskedCategorical
from ._subset import MaskedSubset


@register_kl(MaskedCategorical, MaskedCategorical)
@register_kl(MaskedCategorical, Categorical)
@register_kl(Categorical, MaskedCategorical)
def masked_kl(left: Categorical, right: Categorical) -> Tensor:
    """`Σ p·(log p − log q)` over `p`'s legal actions; where `q` forbids one, its floor."""
    p, q = as_masked(left), as_masked(right)
    if p.num_samples != q.num_samples:
        raise ValueError(
            f"`p` and `q` must have the same number of actions, "
            f"found {p.num_samples} and {q.num_samples}."
        )
    batch = torch.broadcast_shapes(p.batch_shape, q.batch_shape)
    actions = p._actions
    if actions is None:
        actions = torch.arange(p.num_samples, device=p.probs.device)
    log_q, _ = q._look_up(actions.expand(*batch, -1), q._log_probs.expand(*batch, -1))
    # Where p has no mass the gap is -inf, or large enough to overflow in the backward pass.
    gap = zero_at_or_below(p._log_probs - log_q, p.probs.detach(), 0)
    return (p.probs * gap).sum(-1)


def subset_kl(p: MaskedSubset, q: MaskedSubset, value: Tensor) -> Tensor:
    """The sum of each pick's KL, given the earlier picks of `value`: unbiased if `p` drew it."""
    old, new = p._picks(value), q._picks(value)
    return old.total(masked_kl(old.steps, new.steps), masked_kl(old.rest, new.rest))
