"""The two autograd functions behind the token log-probs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._logits import zero_at_or_below
from .._mask import widen
from ._head_tiles import head_gradients, head_summary
from ._softmax_tiles import GPU_LOGITS, Slope, Summary, summarize

_CACHED_LOGITS = 2**18  # a CPU wants a block to stay in its cache


def _split(tensors: Sequence[Tensor], rows: int, dim: int) -> Iterator[Sequence[Tensor]]:
    """Views of about `rows` rows at a time. Flattening would copy `logits[:, :-1]`."""
    shape = tensors[0].shape[dim:-1]
    if math.prod(shape) <= rows:
        yield tensors
        return
    step = max(1, rows // math.prod(shape[1:]))
    for parts in zip(*(x.split(step, dim) for x in tensors), strict=True):
        yield from _split(parts, rows, dim + 1)


def _blocks(logits: Tensor, *others: Tensor) -> Iterable[Sequence[Tensor]]:
    """Each block of logits, with the same rows of the others."""
    if torch.compiler.is_compiling():
        return [(logits, *others)]  # the compiler fuses the temporaries away
    entries = _CACHED_LOGITS if logits.is_cpu else GPU_LOGITS
    return _split((logits, *others), max(1, entries // logits.shape[-1]), 0)


def _results(rows: Summary, picked: Tensor, live: Tensor, divisor: float) -> tuple[Tensor, ...]:
    """Log-prob and entropy, then what the backward pass needs."""
    possible = live & (rows.mass != 0)
    log_prob = torch.where(rows.mass == 0, -math.inf, rows.log_prob(picked, divisor))
    return torch.where(live, log_prob, 0), torch.where(possible, rows.entropy(), 0), possible, *rows


def _save(ctx: Any, tensors: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*tensors, *output[2:])
    ctx.mark_non_differentiable(*output[2:])


class _Final(torch.autograd.Function):
    """Ties a gradient to what it was computed from, and refuses to be differentiated.

    `once_differentiable` ties it to nothing, so that a Hessian comes out as 0.
    """

    @staticmethod
    def forward(gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(
            "Token log-probs and divergences can be differentiated once, but a second derivative "
            "was asked for. For that, use `MaskedCategorical` on the whole logits."
        )


def _final(gradient: Tensor, *sources: Tensor | None) -> Tensor:
    return _Final.apply(gradient, *sources) if torch.is_grad_enabled() else gradient


def finals(grads: list[Tensor], needs: list[bool], *sources: Tensor | None) -> list[Any]:
    return [_final(x, *sources) if need else None for x, need in zip(grads, needs, strict=True)]


class FromLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        logits: Tensor, ids: Tensor, live: Tensor, divisor: float, with_entropy: bool
    ) -> tuple[Tensor, ...]:
        picked = widen(logits.gather(-1, ids))
        rows = Summary(*(torch.empty_like(picked) for _ in Summary._fields))
        for block, *places in _blocks(logits, *rows):
            for place, values in zip(places, summarize(block, divisor, with_entropy), strict=True):
                place.copy_(values)
        return _results(rows, picked, live, divisor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, inputs[:2], output)
        ctx.divisor, ctx.with_entropy = inputs[3:]

    @staticmethod
    def backward(ctx: Any, d_log_prob: Tensor, d_entropy: Tensor, *_: Any) -> Any:
        logits, ids, live, *rows = ctx.saved_tensors
        with torch.no_grad():
            slope = Slope.of(Summary(*rows), live, d_log_prob, d_entropy, ctx.divisor)
            grad, gate = logits.new_empty(logits.shape), live.to(slope.top.dtype)
            for block, out, tokens, counts, *fields in _blocks(logits, grad, ids, gate, *slope):
                part = Slope(*fields)
                dense = part.dense(block, ctx.divisor, ctx.with_entropy)
                _store_where(out, dense.scatter_add_(-1, tokens, part.pick), counts)
        return _final(grad, logits, d_log_prob, d_entropy), None, None, None, None


def _store_where(out: Tensor, x: Tensor, gate: Tensor) -> None:
    """Clear the rows whose `gate` is 0, cast and store, in one pass."""
    if torch.compiler.is_compiling():
        out.copy_(zero_at_or_below(x, gate, 0))
    else:
        torch.ops.aten.threshold_backward.grad_input(x, gate, 0, grad_input=out)


class HeadOptions(NamedTuple):
    divisor: float
    with_entropy: bool
    softcap: float | None
    compute_dtype: torch.dtype | None


class FromHidden(torch.autograd.Function):
    @staticmethod
    def forward(
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ids: Tensor,
        live: Tensor,
        options: HeadOptions,
    ) -> tuple[Tensor, ...]:
        *rows, picked = head_summary(hidden, weight, bias, ids, *options).unbind()
        return _results(Summary(*rows), picked, live, options.divisor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, inputs[:4], output)
        ctx.options = inputs[5]

    @staticmethod
    def backward(ctx: Any, d_log_prob: Tensor, d_entropy: Tensor, *_: Any) -> Any:
        hidden, weight, bias, ids, live, *rows = ctx.saved_tensors
        needs = list(ctx.needs_input_grad[:3])
        with torch.no_grad():
            slope = Slope.of(Summary(*rows), live, d_log_prob, d_entropy, ctx.options.divisor)
            grads = head_gradients(
                needs, torch.stack(slope), hidden, weight, bias, ids, *ctx.options
            )
        grads = finals(grads, needs, hidden, weight, bias, d_log_prob, d_entropy)
        return *grads, None, None, None
