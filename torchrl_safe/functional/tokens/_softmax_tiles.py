"""A softmax over a vocabulary, forward and backward, one tile of logits at a time.

A GPU's time goes to the passes over a tile, so none is made that the options do not call for.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._logits import VANISHING
from .._mask import widen

# A GPU wants few launches: each pass over this many logits takes far longer than starting it.
GPU_LOGITS = 2**26


def spans(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


class Summary(NamedTuple):
    """What log-probs and entropy need of each row, with `s` the exponents below its top."""

    top: Tensor
    mass: Tensor  # Σ exp(s)
    moment: Tensor  # Σ exp(s)·s

    def log_prob(self, logit: Tensor, divisor: float) -> Tensor:
        return (logit - self.top) / divisor - self.mass.log()

    def entropy(self) -> Tensor:
        return self.mass.log() - self.moment / self.mass


def _unit(x: Tensor) -> float:
    """The log of the exponents' base. On the CPU `exp2` is much faster, most of all at -inf."""
    return math.log(2) if x.is_cpu else 1.0


def _exponents(logits: Tensor, top: Tensor, divisor: float) -> Tensor:
    """`s`, in units of `_unit`."""
    scale = 1 / (_unit(logits) * divisor)
    return logits - top if scale == 1 else (logits - top).mul_(scale)


def exp_below(logits: Tensor, top: Tensor, divisor: float = 1) -> Tensor:
    exponents = _exponents(logits, top, divisor)
    return exponents.exp2_() if logits.is_cpu else exponents.exp_()


def _terms_and_exponents(logits: Tensor, top: Tensor, divisor: float) -> tuple[Tensor, Tensor]:
    """The exponents are kept finite, so that a vanished term times its exponent is 0."""
    exponents = _exponents(logits, top, divisor).clamp_min_(VANISHING)
    return exponents.exp2() if logits.is_cpu else exponents.exp(), exponents


def finite_top(top: Tensor) -> Tensor:
    """A finite top gives a row of -inf no mass, in place of NaN."""
    top = widen(top)
    return top.clamp_min(torch.finfo(top.dtype).min)


def summarize(logits: Tensor, divisor: float, with_entropy: bool) -> Summary:
    """Summarise `[..., tile]` logits as three `[..., 1]` tensors, in float32 or wider."""
    if logits.is_cpu:
        logits = widen(logits)  # a GPU casts as it reads
    elif divisor == 1 and not with_entropy:
        return _summarize_fused(logits)
    top = finite_top(logits.amax(-1, True))
    if not with_entropy:
        return Summary(top, exp_below(logits, top, divisor).sum(-1, True), torch.zeros_like(top))
    terms, exponents = _terms_and_exponents(logits, top, divisor)
    mass = terms.sum(-1, True)
    return Summary(top, mass, terms.mul_(exponents).sum(-1, True) * _unit(logits))


def _summarize_fused(logits: Tensor) -> Summary:
    """The top's log-prob is `-log(mass)`, and `log_softmax` finds it in one kernel."""
    top, place = logits.max(-1, True)
    mass = widen(logits).log_softmax(-1).gather(-1, place).neg().exp()
    return Summary(finite_top(top), mass.masked_fill(top.isneginf(), 0), torch.zeros_like(mass))


def merge(tiles: Sequence[Summary], divisor: float) -> Summary:
    """The summary of several tiles of the same rows."""
    tops, masses, moments = (torch.cat(each, -1) for each in zip(*tiles, strict=True))
    top = tops.amax(-1, True)
    scales, shifts = _terms_and_exponents(tops, top, divisor)
    moments = moments + _unit(top) * shifts * masses
    return Summary(top, (scales * masses).sum(-1, True), (scales * moments).sum(-1, True))


class Slope(NamedTuple):
    """A row's gradient is `exp(s)·(base + tilt·s)`, plus `pick` at its token."""

    top: Tensor
    base: Tensor
    tilt: Tensor  # for `s` in units of `_unit`
    pick: Tensor

    @staticmethod
    def of(
        rows: Summary, live: Tensor, d_log_prob: Tensor, d_entropy: Tensor, divisor: float
    ) -> Slope:
        tilt = -d_entropy / rows.mass
        parts = -(d_log_prob + tilt * rows.moment) / rows.mass, tilt * _unit(tilt), d_log_prob
        return Slope(rows.top, *(torch.where(live, x / divisor, 0) for x in parts))

    def dense(self, logits: Tensor, divisor: float, with_entropy: bool) -> Tensor:
        """The gradient of a tile, without the part at the token. A masked row's NaN stays."""
        if not with_entropy:
            return exp_below(logits, self.top, divisor).mul_(self.base)
        terms, exponents = _terms_and_exponents(logits, self.top, divisor)
        return terms.mul_(exponents.mul_(self.tilt).add_(self.base))
