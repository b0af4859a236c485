"""One-sample estimates of a KL divergence."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ._checks import check_choice, check_floating
from ._mask import Mask, widen


def approx_kl(
    log_prob: Tensor, ref_log_prob: Tensor, mask: Tensor | None = None, *, estimator: str = "k3"
) -> Tensor:
    """Estimate KL(policy ‖ reference) at each position (Schulman 2020, "Approximating KL").

    With `d = log_prob − ref_log_prob`, the estimators are `k1 = d`, `k2 = d²/2`,
    `k3 = exp(−d) − 1 + d` and `abs = |d|`.

    Finite inputs give finite results. With `M` the square root of the dtype's largest number
    (1.8e19 in float32), `|d|` stops at `M`; and once `exp(−d)` passes `M` (`d < −44.4` in
    float32), `k3` grows logarithmically, with the same value and slope at the joint.

    Args:
        log_prob: The policy's log-probs of its own samples, in any shape.
        ref_log_prob: The reference's log-probs of the same samples, in the same shape.
        mask: Broadcasts to them. The result is 0 where masked, and scaled by a float mask.
        estimator: `"k1"`, `"k2"`, `"k3"` or `"abs"`.
    """
    check_choice("estimator", estimator, ESTIMATORS)
    check_floating("log_prob", log_prob)
    check_floating("ref_log_prob", ref_log_prob)
    if log_prob.shape != ref_log_prob.shape:
        raise ValueError(
            f"`ref_log_prob` must have the shape of `log_prob`, {tuple(log_prob.shape)}, "
            f"found {tuple(ref_log_prob.shape)}."
        )
    counted = Mask.parse(mask, log_prob, "log_prob")
    d = counted.clear(_bounded_difference(widen(log_prob), ref_log_prob))
    return counted.weigh(ESTIMATORS[estimator](d))


def weighted_by_ratio(kl: Tensor, log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    """`exp(log_prob − old_log_prob)·kl` (DeepSeek-AI 2025), for tensors of one shape.

    As `k3` does, it grows logarithmically once the ratio or the product passes the square root of
    the dtype's largest number. The ratio alone would overflow, and make NaN of a `kl` of 0.
    """
    log_ratio = _bounded_difference(widen(log_prob), old_log_prob)
    room = math.log(torch.finfo(log_ratio.dtype).max) / 2 - kl.detach().abs().clamp_min(1).log()
    joint = room.clamp_min(0)
    within = torch.where(log_ratio > joint, joint, log_ratio)
    beyond = torch.where(log_ratio > joint, log_ratio - joint, 0)
    return kl * (within.exp() * (1 + beyond.log1p()))


def _bounded_difference(a: Tensor, b: Tensor) -> Tensor:
    """`a − b`, small enough to square. An infinite input still shows."""
    d = a - b
    limit = math.sqrt(torch.finfo(d.dtype).max)
    return torch.where(a.isfinite() & b.isfinite(), d.clamp(-limit, limit), d)


def _k3(d: Tensor) -> Tensor:
    info = torch.finfo(d.dtype)
    joint = math.log(info.max) / 2
    within = d.clamp_min(-joint)
    beyond = torch.where(d < -joint, -joint - d, 0)
    far = torch.expm1(-within) + within + math.exp(joint) * beyond.log1p()

    # Near 0 those terms cancel. The series takes over where its truncation is the smaller error.
    is_near = d.abs() < info.eps ** (1 / 7)
    s = torch.where(is_near, d, 0)
    near = s * s / 2 * (1 - s / 3 * (1 - s / 4 * (1 - s / 5 * (1 - s / 6))))
    return torch.where(is_near, near, far)


ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda d: d,
    "k2": lambda d: d * (d / 2),
    "k3": _k3,
    "abs": torch.abs,
}
