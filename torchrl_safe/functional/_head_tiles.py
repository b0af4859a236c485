"""An output layer and its softmax, forward and backward, one tile of logits at a time."""

import math
from typing import Any

import torch
from torch import Tensor

from ._mask import widen
from ._operators import opaque
from ._softmax_tiles import GPU_LOGITS, Slope, merge, spans, summarize

_CPU_TOKENS, _CPU_WORDS = 512, 1024
_GPU_TOKENS = 8192
_HAS_OUT_DTYPE = torch.__version__ >= "2.8" and torch.version.hip is None


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _dtypes(
    hidden: Tensor, weight: Tensor, compute_dtype: torch.dtype | None
) -> tuple[torch.dtype, torch.dtype]:
    """Those of a product's factors and of its result.

    Tensor cores can sum bfloat16 factors into float32. They can float16 too, but the gradient of
    the logits is a factor as well, and would underflow.
    """
    if compute_dtype is not None:
        return compute_dtype, compute_dtype
    if _HAS_OUT_DTYPE and hidden.dtype == weight.dtype == torch.bfloat16 and _has_cores(hidden):
        return torch.bfloat16, torch.float32
    return _wide(hidden.dtype), _wide(hidden.dtype)


def _has_cores(x: Tensor) -> bool:
    return x.is_meta or (x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False))


def _product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast leaves a product alone that is given its dtype, or its destination."""
    if dtype != left.dtype:
        return torch.mm(left, right, out_dtype=dtype)
    return torch.mm(left, right, out=left.new_empty(len(left), right.shape[1]))


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`total + left @ right`, summed in float32 or wider and in place; None stands for 0."""
    if total is None:
        return _product(left, right, dtype)
    total = widen(total)
    if total.dtype == left.dtype:
        return total.addmm_(left, right)
    return total.add_(_product(left, right, dtype))


def _logits(
    product: Tensor, bias: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor | None]:
    """A tile's logits, and the tanh that capped them."""
    tile = product if bias is None else widen(product).add_(bias)
    if softcap is None:
        return tile, None
    tanh = widen(tile).div_(softcap).tanh_()
    if bias is None:
        return softcap * tanh, tanh
    return (softcap * tanh).masked_fill_(bias.isneginf(), -math.inf), tanh


def _locate(ids: Tensor, words: slice, width: int) -> tuple[Tensor, Tensor]:
    """Each token's column in a tile, and whether it lies in that tile at all."""
    offset = ids - words.start
    column = offset.clamp(0, width - 1)
    return column, column == offset


def _tile_spans(hidden: Tensor, weight: Tensor) -> tuple[list[slice], list[slice]]:
    tokens, words = _CPU_TOKENS, _CPU_WORDS
    if not hidden.is_cpu:
        # The gradient of a tile's weights is a temporary too, with a row for each feature.
        rows = max(min(len(hidden), _GPU_TOKENS), hidden.shape[1], 1)
        # Tensor cores want rows of the tile that start at a round address.
        tokens, words = _GPU_TOKENS, math.ceil(GPU_LOGITS / rows / 128) * 128
    return spans(len(hidden), tokens), spans(len(weight), words)


def _blank_summary(hidden: Tensor, *arguments: Any) -> Tensor:
    return hidden.new_empty(4, hidden.shape[0], 1, dtype=_wide(arguments[-1] or hidden.dtype))


@opaque(_blank_summary)
def head_summary(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    divisor: float,
    with_entropy: bool,
    softcap: float | None,
    compute_dtype: torch.dtype | None,
) -> Tensor:
    """The `Summary` of each row and then its token's logit, stacked."""
    factor, result = _dtypes(hidden, weight, compute_dtype)
    summary = _blank_summary(hidden, compute_dtype)
    token_spans, word_spans = _tile_spans(hidden, weight)
    for span in token_spans:
        inputs, picked, tiles = hidden[span].to(factor), summary[-1, span], []
        for words in word_spans:
            head, offset = weight[words].to(factor), None if bias is None else bias[words]
            tile, _ = _logits(_product(inputs, head.T, result), offset, softcap)
            column, inside = _locate(ids[span], words, len(head))
            picked = torch.where(inside, tile.gather(-1, column), picked)
            tiles.append(summarize(tile, divisor, with_entropy))
        summary[:, span] = torch.stack([*merge(tiles, divisor), picked])
    return summary


def _blank_gradients(
    hidden: Tensor, weight: Tensor, bias: Any, ids: Any, slope: Tensor, needs: list[bool], *_: Any
) -> list[Tensor]:
    """For `hidden`, `weight` and `bias`; with no entries where `needs` is False."""
    return [
        slope.new_zeros(hidden.shape if needs[0] else 0),
        weight.new_empty(weight.shape if needs[1] else 0),
        slope.new_zeros(weight.shape[0] if needs[2] else 0),
    ]


@opaque(_blank_gradients)
def head_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    slope: Tensor,
    needs: list[bool],
    divisor: float,
    with_entropy: bool,
    softcap: float | None,
    compute_dtype: torch.dtype | None,
) -> list[Tensor]:
    """From a stacked `Slope`. The masked rows of `hidden` must be finite."""
    factor, result = _dtypes(hidden, weight, compute_dtype)
    d_hidden, d_weight, d_bias = _blank_gradients(hidden, weight, bias, ids, slope, needs)
    inputs, (token_spans, word_spans) = hidden.to(factor), _tile_spans(hidden, weight)
    # Words outermost: a half-precision weight's gradient is summed in float32, slice by slice.
    for words in word_spans:
        head, offset = weight[words].to(factor), None if bias is None else bias[words]
        d_head = None
        for span in token_spans:
            tile, tanh = _logits(_product(inputs[span], head.T, result), offset, softcap)
            part = Slope(*slope[:, span])
            grad = part.dense(tile, divisor, with_entropy)
            column, inside = _locate(ids[span], words, len(head))
            grad.scatter_add_(-1, column, torch.where(inside, part.pick, 0))
            if tanh is not None:
                grad *= 1 - tanh.square_()
            if needs[2]:
                d_bias[words] += grad.sum(0)
            grad = grad.to(factor)
            if needs[0]:
                _add_product(d_hidden[span], grad, head, result)
            if needs[1]:
                d_head = _add_product(d_head, grad.T, inputs[span], result)
        if needs[1]:
            d_weight[words] = 0 if d_head is None else d_head
    return [d_hidden, d_weight, d_bias]
