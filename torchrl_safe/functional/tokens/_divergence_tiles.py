"""The divergence between two output layers, forward and backward, one tile of logits at a time.

`p` is the student's distribution, `q` the teacher's, `m` their mixture, and `z` a log-normaliser.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._logits import zero_at_or_below
from .._operators import opaque
from ._head_tiles import Head, blank_gradients, blank_summary, tile_spans
from ._softmax_tiles import GPU_LOGITS, exp_below, finite_top

_GPU_LOGITS = GPU_LOGITS // 16  # several tiles are held at once


def _weighted(probs: Tensor, x: Tensor) -> Tensor:
    """`probs·x`, which is 0 at a token that is ruled out, whatever `x` is there."""
    return zero_at_or_below(x, probs, 0).mul_(probs)


def _log_mixture(p: Tensor, q: Tensor, beta: float) -> Tensor:
    return p.lerp(q, beta).clamp_min_(torch.finfo(p.dtype).tiny).log_()


def _kl(tiles: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor, Tensor]:
    """KL(x ‖ y) and both `z`, in one pass over tiles of logits: it is `E[x − y] − z_x + z_y`."""
    parts = []
    for x, y in tiles:
        top_x, top_y = (finite_top(each.amax(-1, True)) for each in (x, y))
        mass_y, terms = exp_below(y, top_y).sum(-1, True), exp_below(x, top_x)
        gap = _weighted(terms, x.sub_(y)).sum(-1, True)
        parts.append(torch.stack([top_x, terms.sum(-1, True), top_y, mass_y, gap]))
    top_x, mass_x, top_y, mass_y, gap = torch.cat(parts, -1)
    (scale, peak_x, rest_x), (_, peak_y, rest_y) = _merged(top_x, mass_x), _merged(top_y, mass_y)
    # Part by part, since a whole `z` is rounded by more than two close models differ.
    kl = _weighted(scale, gap).sum(-1, True) - (peak_x - peak_y) - (rest_x - rest_y)
    return kl, peak_x + rest_x, peak_y + rest_y


def _merged(tops: Tensor, masses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What turns each tile's terms into probabilities, the largest logit, and the rest of `z`."""
    peak = tops.amax(-1, True)
    scale = exp_below(tops, peak)
    total = (scale * masses).sum(-1, True)
    return scale / total, peak, total.log()


def _kls_to_mixture(
    tiles: Iterable[tuple[Tensor, Tensor]], z_p: Tensor, z_q: Tensor, beta: float
) -> tuple[Tensor, Tensor]:
    """KL(p ‖ m) and KL(q ‖ m). They need a pass of their own, since `m` needs both `z`."""
    of_p, of_q = torch.zeros_like(z_p), torch.zeros_like(z_q)
    for x, y in tiles:
        p, q = exp_below(x, z_p), exp_below(y, z_q)
        log_m = _log_mixture(p, q, beta)
        of_p += _weighted(p, x.sub_(z_p).sub_(log_m)).sum(-1, True)
        of_q += _weighted(q, y.sub_(z_q).sub_(log_m)).sum(-1, True)
    return of_p, of_q


def _scaled(tile: Tensor, divisor: float, dtype: torch.dtype) -> Tensor:
    return tile.to(dtype) if divisor == 1 else tile.to(dtype).div_(divisor)


@opaque(blank_summary)
def divergence_summary(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    divisor: float,
    softcap: float | None,
    teacher_softcap: float | None,
    compute_dtype: torch.dtype | None,
) -> Tensor:
    """Each row's divergence, the KL in it that starts from `p`, `z_p` and `z_q`, stacked."""
    student = Head(hidden, weight, bias, softcap, compute_dtype)
    teacher = Head(teacher_hidden, teacher_weight, teacher_bias, teacher_softcap, compute_dtype)
    summary = blank_summary(hidden, compute_dtype)
    token_spans, word_spans = tile_spans(hidden, weight, _GPU_LOGITS)

    def tiles(span: slice, *heads: Head) -> Iterable[Any]:
        for words in word_spans:
            yield [_scaled(head.logits(span, words), divisor, summary.dtype) for head in heads]

    for span in token_spans:
        if beta == 0:
            value, z_q, z_p = _kl(tiles(span, teacher, student))
        else:
            value, z_p, z_q = _kl(tiles(span, student, teacher))
        of_p = value
        if 0 < beta < 1:
            of_p, of_q = _kls_to_mixture(tiles(span, student, teacher), z_p, z_q, beta)
            value = beta * of_q + (1 - beta) * of_p
        summary[:, span] = torch.stack([value, of_p, z_p, z_q])
    return summary


@opaque(blank_gradients)
def divergence_gradients(
    needs: list[bool],
    slope: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    divisor: float,
    softcap: float | None,
    teacher_softcap: float | None,
    compute_dtype: torch.dtype | None,
) -> list[Tensor]:
    """`slope` is the summary, with the divergence's gradient in place of its value."""
    teacher = Head(teacher_hidden, teacher_weight, teacher_bias, teacher_softcap, compute_dtype)

    def d_logits(tile: Tensor, span: slice, words: slice) -> Tensor:
        outer, of_p, z_p, z_q = slope[:, span]
        x, y = (_scaled(each, divisor, slope.dtype) for each in (tile, teacher.logits(span, words)))
        p = exp_below(x, z_p)
        if beta == 0:
            return p.sub_(exp_below(y, z_q)).mul_(outer / divisor)
        if beta == 1:
            return _weighted(p, x.sub_(y).sub_(z_p - z_q + of_p)).mul_(outer / divisor)
        log_m = _log_mixture(p, exp_below(y, z_q), beta)
        return _weighted(p, x.sub_(z_p + of_p).sub_(log_m)).mul_(outer * (1 - beta) / divisor)

    student = Head(hidden, weight, bias, softcap, compute_dtype)
    gradients = blank_gradients(needs, slope, hidden, weight)
    return student.backward(tile_spans(hidden, weight, _GPU_LOGITS), d_logits, gradients)
