"""The two autograd functions behind the token log-probs: how each cuts its logits into tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._mask import widen
from ._softmax_tiles import Slope, Summary, merge, summarize

_CACHED_LOGITS = 2**18
_TILE_TOKENS, _TILE_VOCABULARY = 512, 1024


def _row_blocks(shape: Sequence[int], rows: int) -> Iterator[tuple[slice, ...]]:
    """Cover `shape` with slices of about `rows` entries. Flattening would copy `logits[:, :-1]`."""
    if math.prod(shape) <= rows:
        yield ()
        return
    inner = math.prod(shape[1:])
    for outer in _spans(shape[0], max(1, rows // inner)):
        for rest in _row_blocks(shape[1:], rows):
            yield (outer, *rest)


def _spans(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _blocks_of(logits: Tensor) -> list[tuple[slice, ...]]:
    if torch.compiler.is_compiling():
        return [()]  # the compiler fuses the temporaries away
    # A CPU wants a block to stay in its cache. A GPU wants few launches.
    entries = _CACHED_LOGITS if logits.is_cpu else max(_CACHED_LOGITS, logits.numel() // 64)
    return list(_row_blocks(logits.shape[:-1], max(1, entries // logits.shape[-1])))


def _results(rows: Summary, picked: Tensor, live: Tensor, divisor: float) -> tuple[Tensor, ...]:
    """Log-prob and entropy, then what the backward pass needs."""
    possible = live & (rows.mass != 0)
    log_prob = torch.where(rows.mass == 0, -math.inf, rows.log_prob(picked, divisor))
    return torch.where(live, log_prob, 0), torch.where(possible, rows.entropy(), 0), possible, *rows


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _blank_summary(ids: Tensor, dtype: torch.dtype) -> Summary:
    return Summary(*(torch.empty_like(ids, dtype=_wide(dtype)) for _ in Summary._fields))


def _store(rows: Summary, where: Any, part: Summary) -> None:
    for whole, values in zip(rows, part, strict=True):
        whole[where] = values


def _save(ctx: Any, tensors: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*tensors, *output[2:])
    ctx.mark_non_differentiable(*output[2:])


class FromLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        logits: Tensor, ids: Tensor, live: Tensor, divisor: float, with_entropy: bool
    ) -> tuple[Tensor, ...]:
        rows = _blank_summary(ids, logits.dtype)
        for block in _blocks_of(logits):
            _store(rows, block, summarize(logits[block], divisor, with_entropy))
        return _results(rows, logits.gather(-1, ids), live, divisor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, inputs[:2], output)
        ctx.divisor, ctx.with_entropy = inputs[3:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_log_prob: Tensor, d_entropy: Tensor, *_: Any) -> Any:
        logits, ids, live, *rows = ctx.saved_tensors
        slope = Slope.of(Summary(*rows), live, d_log_prob, d_entropy, ctx.divisor)
        grad = torch.empty_like(logits)
        for block in _blocks_of(logits):
            part = Slope(*(x[block] for x in slope))
            dense = part.dense(logits[block], ctx.divisor, ctx.with_entropy)
            grad[block] = dense.scatter_add_(-1, ids[block], part.pick)
        return grad, None, None, None, None


@dataclass(frozen=True)
class HeadOptions:
    divisor: float
    with_entropy: bool
    softcap: float | None
    compute_dtype: torch.dtype


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, summed in float32 or wider and in place; None stands for 0.

    Each product is given its destination, so autocast leaves it alone.
    """
    if total is None:
        return torch.mm(left, right, out=left.new_empty(len(left), right.shape[1]))
    total = widen(total)
    if total.dtype == left.dtype:
        return total.addmm_(left, right)
    return total.add_(_add_product(None, left, right))


def _head_tile(
    hidden: Tensor, head: Tensor, bias: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor | None]:
    """The logits of some words, in float32 or wider, and the tanh that capped them."""
    start = None if bias is None else bias.to(_wide(head.dtype)).repeat(len(hidden), 1)
    tile = widen(_add_product(start, hidden, head.T))
    if softcap is None:
        return tile, None
    tanh = tile.div_(softcap).tanh_()
    if bias is None:
        return softcap * tanh, tanh
    return (softcap * tanh).masked_fill_(bias.isneginf(), -math.inf), tanh


def _locate(ids: Tensor, words: slice, width: int) -> tuple[Tensor, Tensor]:
    """Each token's column in a tile, and whether it lies in that tile at all."""
    column = (ids - words.start).clamp(0, width - 1)
    return column, column + words.start == ids


def _tile_spans(hidden: Tensor, weight: Tensor) -> tuple[list[slice], list[slice]]:
    scale = 1 if hidden.is_cpu else 4
    return _spans(len(hidden), scale * _TILE_TOKENS), _spans(len(weight), scale * _TILE_VOCABULARY)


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
        dtype, divisor = options.compute_dtype, options.divisor
        rows = _blank_summary(ids, dtype)
        picked = torch.zeros_like(rows.top)
        token_spans, word_spans = _tile_spans(hidden, weight)
        for span in token_spans:
            inputs, seen = hidden[span].to(dtype), None
            for words in word_spans:
                head, offset = weight[words].to(dtype), None if bias is None else bias[words]
                tile, _ = _head_tile(inputs, head, offset, options.softcap)
                column, inside = _locate(ids[span], words, len(head))
                picked[span] = torch.where(inside, tile.gather(-1, column), picked[span])
                part = summarize(tile, divisor, options.with_entropy)
                seen = part if seen is None else merge(seen, part, divisor)
            assert seen is not None
            _store(rows, span, seen)
        return _results(rows, picked, live, divisor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, inputs[:4], output)
        ctx.options = inputs[5]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_log_prob: Tensor, d_entropy: Tensor, *_: Any) -> Any:
        hidden, weight, bias, ids, live, *rows = ctx.saved_tensors
        options: HeadOptions = ctx.options
        slope = Slope.of(Summary(*rows), live, d_log_prob, d_entropy, options.divisor)
        inputs, zeros = hidden.to(options.compute_dtype), slope.top.new_zeros
        d_hidden = zeros(hidden.shape) if ctx.needs_input_grad[0] else None
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        d_bias = zeros(len(weight)) if ctx.needs_input_grad[2] else None
        token_spans, word_spans = _tile_spans(hidden, weight)
        # Words outermost: a half-precision weight's gradient is summed in float32, slice by slice.
        for words in word_spans:
            head, offset = weight[words].to(inputs.dtype), None if bias is None else bias[words]
            d_head = None
            for span in token_spans:
                tile, tanh = _head_tile(inputs[span], head, offset, options.softcap)
                part = Slope(*(x[span] for x in slope))
                grad = part.dense(tile, options.divisor, options.with_entropy)
                column, inside = _locate(ids[span], words, len(head))
                grad.scatter_add_(-1, column, torch.where(inside, part.pick, 0))
                if tanh is not None:
                    grad *= 1 - tanh.square_()
                if d_bias is not None:
                    d_bias[words] += grad.sum(0)
                grad = grad.to(inputs.dtype)
                if d_hidden is not None:
                    _add_product(d_hidden[span], grad, head)
                if d_weight is not None:
                    d_head = _add_product(d_head, grad.T, inputs[span])
            if d_weight is not None:
                d_weight[words] = 0 if d_head is None else d_head
        return d_hidden, d_weight, d_bias, None, None, None
