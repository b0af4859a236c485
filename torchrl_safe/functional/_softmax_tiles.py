"""A softmax over a vocabulary, forward and backward, one tile of logits at a time.

The work is in base 2, because on the CPU `exp2` is much faster than `exp`, most of all at -inf.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._logits import VANISHING
from ._mask import widen

_LN2 = math.log(2)


class Summary(NamedTuple):
    """What log-probs and entropy need of each row, with `s` the exponents below its top."""

    top: Tensor
    mass: Tensor  # Σ 2^s
    moment: Tensor  # Σ 2^s · s

    def log_prob(self, logit: Tensor, divisor: float) -> Tensor:
        return (logit - self.top) / divisor - self.mass.log()

    def entropy(self) -> Tensor:
        return self.mass.log() - _LN2 * self.moment / self.mass


def _exponents(logits: Tensor, top: Tensor, divisor: float) -> Tensor:
    """Base-2 exponents, kept finite so that a vanished term times its exponent is 0."""
    return (logits - top).mul_(1 / (_LN2 * divisor)).clamp_min_(VANISHING)


def summarize(logits: Tensor, divisor: float, with_entropy: bool) -> Summary:
    """Summarise `[..., tile]` logits as three `[..., 1]` tensors."""
    logits = widen(logits)
    # A finite top gives a row of -inf no mass, in place of NaN.
    top = logits.amax(-1, True).clamp_min(torch.finfo(logits.dtype).min)
    exponents = _exponents(logits, top, divisor)
    if not with_entropy:
        return Summary(top, exponents.exp2_().sum(-1, True), torch.zeros_like(top))
    terms = exponents.exp2()
    mass = terms.sum(-1, True)
    return Summary(top, mass, terms.mul_(exponents).sum(-1, True))


def merge(a: Summary, b: Summary, divisor: float) -> Summary:
    """The summary of two tiles of the same rows."""
    top = torch.maximum(a.top, b.top)
    mass = moment = torch.zeros_like(top)
    for part in (a, b):
        shift = _exponents(part.top, top, divisor)
        mass = mass + shift.exp2() * part.mass
        moment = moment + shift.exp2() * (part.moment + shift * part.mass)
    return Summary(top, mass, moment)


class Slope(NamedTuple):
    """A row's gradient is `2^s · (base + tilt·s)`, plus `pick` at its token."""

    top: Tensor
    base: Tensor
    tilt: Tensor
    pick: Tensor

    @staticmethod
    def of(
        rows: Summary, live: Tensor, d_log_prob: Tensor, d_entropy: Tensor, divisor: float
    ) -> Slope:
        tilt = -_LN2 * d_entropy / rows.mass
        base = -(d_log_prob + tilt * rows.moment) / rows.mass
        return Slope(
            rows.top, *(torch.where(live, x / divisor, 0) for x in (base, tilt, d_log_prob))
        )

    def dense(self, logits: Tensor, divisor: float, with_entropy: bool) -> Tensor:
        """The gradient of a tile, without the part at the token."""
        # This clears a masked row. A NaN in a row that counts lives on in `base`.
        exponents = _exponents(logits, self.top, divisor).nan_to_num_(nan=0.0)
        if not with_entropy:
            return exponents.exp2_().mul_(self.base)
        return exponents.exp2().mul_(exponents.mul_(self.tilt).add_(self.base))
