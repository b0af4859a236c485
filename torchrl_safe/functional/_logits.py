"""The rules that turn logits into a distribution over the legal actions.

A *score* is a logit that is -inf for an illegal action.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._checks import assert_async, check_non_negative

# exp and exp2 of this are exactly 0 in every dtype, and a product with it cannot overflow.
VANISHING = -2000.0
# Up to this many entries, one `where` is quicker than the five kernels that do not branch.
_FEW = 4096
# Scratch tensors of this many entries stay in the CPU's cache, and need no fresh pages.
_TILE = 65536
_USUAL_FLOOR = math.log(1e-8)
_UNDRAWABLE = (
    "A legal action has a logit of NaN or +inf (or a NaN, infinite or negative prob), so no action "
    "can be chosen. Check the network's output, and that non-zero in `mask` means legal."
)


def default_floor(num_actions: int) -> float:
    """Low enough that all the floored actions together add less than 1e-6 of mass."""
    return _USUAL_FLOOR if num_actions <= 100 else math.log(1e-6 / num_actions)


def temperature_divisor(temperature: float) -> float:
    """Temperature 0 means greedy sampling, and leaves the log-probs as they are."""
    if isinstance(temperature, Tensor):
        raise TypeError("`temperature` must be a number, found a tensor. Pass float(temperature).")
    check_non_negative("temperature", temperature)
    return temperature or 1.0


def is_exporting() -> bool:
    """Whether a graph is being recorded for another runtime, which has only plain operations."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


def zero_at_or_below(x: Tensor, gate: Tensor, level: float) -> Tensor:
    """`where(gate <= level, 0, x)`, through ReLU's backward kernel.

    That kernel selects without branching. On the CPU `where` branches, and is some twenty times
    slower under a mask that it cannot predict.
    """
    return torch.ops.aten.threshold_backward.default(x, gate, level)


def at_least(x: Tensor, level: float) -> Tensor:
    """`clamp_min`, with a backward pass that does not branch either."""
    return torch.threshold(x, level, level)


def floored(log_probs: Tensor, floor: float) -> Tensor:
    """Raise the values alone: without its gradient, a confident mistake could not be corrected."""
    if is_exporting():
        return log_probs.clamp_min(floor)
    finite = torch.threshold(log_probs, -math.inf, floor)  # -inf − -inf would be NaN
    return at_least(finite.detach(), floor) + (finite - finite.detach())


def _is_large_on_cpu(x: Tensor, entries: int) -> bool:
    # A compiler chooses its own kernels, and a look at the size would tie its graph to that size.
    is_large = not torch.compiler.is_compiling() and x.numel() > entries and x.is_cpu
    return is_large and not torch.jit.is_tracing()


def as_number(flags: Tensor) -> Tensor:
    """Booleans to compute with. The CPU casts them three times as fast by way of bytes."""
    return flags.to(torch.uint8) if _is_large_on_cpu(flags, _FEW) else flags


def legal_scores(logits: Tensor, legal: Tensor | None) -> tuple[Tensor, Tensor]:
    """Scores, and which rows had no legal action. In those, action 0 has been made legal."""
    if legal is None:
        scores = logits.clone()
    elif not _is_large_on_cpu(logits, _FEW):
        scores = torch.where(legal, logits, -math.inf)
    else:
        # In place, because fresh memory costs more than these kernels do.
        penalty = as_number(legal).to(logits.dtype)
        torch.threshold_(penalty.sub_(1), -1, -math.inf)  # 0 if legal, or else -inf
        scores = zero_at_or_below(logits, penalty, -math.inf).add_(penalty)
    if torch.jit.is_tracing():  # a trace would lose the write through a view, below
        empty = scores.amax(-1, True) == -math.inf
        is_first = torch.arange(scores.shape[-1], device=scores.device) == 0
        return scores.masked_fill(empty & is_first, 0), empty.squeeze(-1)
    # Autograd need not know: a softmax over one action passes no gradient back.
    values = scores.detach() if scores.requires_grad else scores
    empty = values.amax(-1).isneginf()
    values.select(-1, 0).masked_fill_(empty, 0)
    return scores, empty


def cool(scores: Tensor, temperature: float) -> Tensor:
    """Divide by the temperature. Subtracting the top first stops a large logit reaching +inf."""
    divisor = temperature_divisor(temperature)
    return scores if divisor == 1 else (scores - scores.detach().amax(-1, True)) / divisor


def best(scores: Tensor, actions: Tensor | None = None) -> Tensor:
    """The index of each row's first largest score, or the entry of `actions` there."""
    top, index = scores.detach().max(-1, True)
    assert_async(top < math.inf, _UNDRAWABLE)
    return (index if actions is None else actions.gather(-1, index)).squeeze(-1)


def ranked(scores: Tensor, k: int, break_ties: bool = False) -> Tensor:
    """The indices of each row's `k` largest scores, in order; on request, the first in a tie."""
    scores = scores.detach()
    assert_async(scores.amax(-1) < math.inf, _UNDRAWABLE)
    if not break_ties:
        return scores.topk(k).indices
    if not is_exporting():
        return scores.sort(dim=-1, descending=True, stable=True).indices[..., :k].contiguous()
    found = []
    for _ in range(k):  # ONNX has no stable sort
        found.append(scores.argmax(-1, True))
        scores = scores.scatter(-1, found[-1], -math.inf)
    return torch.cat(found, -1)


def perturbed(log_probs: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`[*shape, ...]` log-probs plus Gumbel noise, whose largest entry is a sample."""
    log_probs, limits = log_probs.expand(*shape, *log_probs.shape), torch.finfo(log_probs.dtype)
    # Infinite noise would lift an illegal action's -inf to NaN.
    uniform = torch.rand_like(log_probs).clamp(limits.tiny, 1 - limits.eps / 2)
    return log_probs - (-uniform.log()).log()


def draw(scores: Tensor, shape: tuple[int, ...], actions: Tensor | None) -> Tensor:
    """Sample `[*shape, ...]` indices, or the entries of `actions` at them."""
    if is_exporting():
        noisy = perturbed(scores.detach().log_softmax(-1), shape)
        return best(noisy, None if actions is None else actions.expand_as(noisy))
    rows, count = scores if scores.ndim <= 2 else scores.flatten(0, -2), math.prod(shape)
    if not _is_large_on_cpu(rows, _TILE):
        drawn = _draw_at_least(count, rows)
    else:
        tiles = torch.atleast_2d(rows).split(max(1, _TILE // rows.shape[-1]))
        drawn = torch.cat([_draw_at_least(count, tile) for tile in tiles])
    if drawn.ndim != scores.ndim:
        drawn = drawn.view(*scores.shape[:-1], drawn.shape[-1])
    if actions is not None:
        drawn = actions.gather(-1, drawn)
    if not shape:
        return drawn.select(-1, 0).contiguous()
    return drawn.movedim(-1, 0).narrow_copy(0, 0, count).reshape(shape + scores.shape[:-1])


def draw_uniformly(legal: Tensor) -> Tensor:
    """One legal index of each row, or 0: the first of some exponential clocks to ring.

    `multinomial` draws the same from the same random numbers, but refuses a row of zeros.
    """
    clocks = torch.empty(legal.shape, dtype=torch.float32, device=legal.device).exponential_()
    return (as_number(legal) / clocks.clamp_min_(torch.finfo(clocks.dtype).tiny)).argmax(-1)


def _draw_at_least(count: int, rows: Tensor) -> Tensor:
    """Asked for two or more, `multinomial` inverts the CDF; for one it draws noise for each action.

    On the CPU the noise is far slower. A CDF in float32 is too coarse for a large vocabulary.
    """
    probs, count = rows.softmax(-1), max(count, 2 if rows.is_cpu else 1)
    if count > 1 and not rows.is_mps:  # which has no float64
        probs = probs.double()
    try:
        return torch.multinomial(probs, count, True)
    except RuntimeError as error:
        if "invalid multinomial" not in str(error):
            raise
        raise RuntimeError(_UNDRAWABLE) from None
