"""The exact divergence between a student's next token and a teacher's."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._logits import temperature_divisor
from ._divergence_tiles import divergence_gradients, divergence_summary
from ._kernels import finals
from ._log_probs import check_devices, check_head, live_tokens, on_live_rows


def token_divergence_from_hidden(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    mask: Tensor | None = None,
    *,
    beta: float = 1.0,
    temperature: float = 1.0,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    compute_dtype: torch.dtype | None = None,
) -> Tensor:
    """The divergence over the whole vocabulary at each token, without ever holding the logits.

    Each model is given as in `token_log_probs_from_hidden`, whose other arguments mean the same
    here. The teacher gets no gradient, and may have another number of features. The result is
    `[..., T]`. A KL is infinite if its second model rules out a token that its first allows.

    Args:
        beta: 1 is KL(student ‖ teacher), and 0 is KL(teacher ‖ student). Between them it is
            `β·KL(teacher ‖ m) + (1 − β)·KL(student ‖ m)`, with `m = β·teacher + (1 − β)·student`
            (Agarwal et al. 2024).
        temperature: Divides both models' logits. The result is not scaled by its square.
    """
    check_head(hidden, weight, bias, softcap, compute_dtype)
    check_head(teacher_hidden, teacher_weight, teacher_bias, teacher_softcap, None, "teacher_")
    _check_pair(hidden, weight, teacher_hidden, teacher_weight, beta)
    options = beta, temperature_divisor(temperature), softcap, teacher_softcap, compute_dtype
    teacher = [None if x is None else x.detach() for x in (teacher_weight, teacher_bias)]

    def diverge(live: Tensor, rows: Tensor, teacher_rows: Tensor) -> list[Tensor]:
        summary = _Divergence.apply(rows, weight, bias, teacher_rows, *teacher, live, options)
        return [torch.where(live, summary[0], 0)]

    live = live_tokens(mask, hidden[..., 0], weight.shape[0]).unsqueeze(-1)
    inputs = hidden, teacher_hidden.detach()
    return on_live_rows(diverge, live, *inputs, may_skip=mask is not None)[0].squeeze(-1)


def _check_pair(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, beta: float
) -> None:
    check_devices("hidden", hidden, teacher_hidden=teacher_hidden)
    if teacher_hidden.shape[:-1] != hidden.shape[:-1]:
        raise ValueError(
            f"`teacher_hidden` has shape {tuple(teacher_hidden.shape)}, but `hidden` has shape "
            f"{tuple(hidden.shape)}. Only the features may differ: run both on the same tokens."
        )
    if teacher_weight.shape[0] != weight.shape[0]:
        raise ValueError(
            f"`teacher_weight` has a vocabulary of {teacher_weight.shape[0]}, but `weight` has one "
            f"of {weight.shape[0]}. The models must share a tokenizer. If they do and their heads "
            "are padded differently, slice both to its length."
        )
    if isinstance(beta, Tensor) or not 0 <= beta <= 1:
        raise ValueError(f"`beta` must be a number from 0 to 1, found {beta!r}.")


class _Divergence(torch.autograd.Function):
    """The summary of `divergence_summary`, of which only the divergence has a gradient."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        *heads, _, options = inputs
        return divergence_summary(*heads, *options)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:-1], output)
        ctx.options = inputs[-1]

    @staticmethod
    def backward(ctx: Any, d_summary: Tensor) -> Any:
        *heads, live, summary = ctx.saved_tensors
        needs = list(ctx.needs_input_grad[:3])
        with torch.no_grad():
            # Under an infinite normaliser, a masked row has no probabilities and so no gradient.
            slope = torch.cat([d_summary[:1], torch.where(live, summary[1:], math.inf)])
            grads = divergence_gradients(needs, slope, *heads, *ctx.options)
        return *finals(grads, needs, *heads, d_summary), *[None] * 5
