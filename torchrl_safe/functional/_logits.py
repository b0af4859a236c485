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


def default_floor(num_actions: int) -> float:
    """Low enough that all the floored actions together add less than 1e-6 of mass."""
    return math.log(min(1e-8, 1e-6 / num_actions))


def temperature_divisor(temperature: float) -> float:
    """Temperature 0 means greedy sampling, and leaves the log-probs as they are."""
    check_non_negative("temperature", temperature)
    return temperature or 1.0


def zero_at_or_below(x: Tensor, gate: Tensor, level: float) -> Tensor:
    """`where(gate <= level, 0, x)`, through ReLU's backward kernel.

    That kernel selects without branching. On the CPU `where` branches, and is some twenty times
    slower under a mask that it cannot predict.
    """
    return torch.ops.aten.threshold_backward(x, gate, level)


def at_least(x: Tensor, level: float) -> Tensor:
    """`clamp_min`, with a backward pass that does not branch either."""
    return torch.threshold(x, level, level)


def legal_scores(logits: Tensor, legal: Tensor | None) -> tuple[Tensor, Tensor]:
    """Scores, and each row's largest. Where that is -inf, action 0 has been made legal."""
    if legal is None:
        scores = logits.clone()
    else:
        gate = legal.view(torch.uint8).to(logits.dtype)  # a cast from bool is not vectorised
        # (gate - 1) / gate is 0 for a legal action and -inf for an illegal one.
        scores = torch.addcdiv(zero_at_or_below(logits, gate, 0), gate - 1, gate)
    # Autograd need not know: a softmax over one action passes no gradient back.
    values = scores.detach()
    top = values.amax(-1)
    values.select(-1, 0).masked_fill_(top.isneginf(), 0)
    return scores, top


def cool(scores: Tensor, divisor: float) -> Tensor:
    """Divide by the temperature. Subtracting the top first stops a large logit reaching +inf."""
    return scores if divisor == 1 else (scores - scores.detach().amax(-1, True)) / divisor


def check_drawable(top: Tensor) -> None:
    assert_async(
        top < math.inf,
        "A legal action has a logit of NaN or +inf (or a NaN, infinite or negative prob), so no "
        "action can be chosen. Check the network's output, and that True in `mask` means legal.",
    )


def draw(probs: Tensor, count: int) -> Tensor:
    """Sample `[..., count]` indices by inverting the CDF.

    The CDF is summed in integers. That is exact in any order, so an action of probability 0 has
    no width on any device, and one of 250,000 keeps its precision.
    """
    cdf = (probs * 2.0**50).long().cumsum(-1)
    uniform = torch.rand((*cdf.shape[:-1], count), dtype=torch.float64, device=cdf.device)
    return torch.searchsorted(cdf, (uniform * cdf[..., -1:]).long(), right=True)
