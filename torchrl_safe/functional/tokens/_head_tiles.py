"""An output layer and its softmax, forward and backward, one tile of logits at a time."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._mask import widen
from .._operators import opaque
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


class Head:
    """An output layer and its `[tokens, features]` input."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        softcap: float | None,
        compute_dtype: torch.dtype | None,
    ) -> None:
        self._factor, self._result = _dtypes(hidden, weight, compute_dtype)
        self._inputs, self._weight = hidden.to(self._factor), weight
        self._bias, self._softcap = bias, softcap

    def logits(self, span: slice, words: slice) -> Tensor:
        """A tile, which the caller may overwrite."""
        return self._capped(span, words, self._weight[words].to(self._factor))[0]

    def backward(
        self,
        tiles: tuple[list[slice], list[slice]],
        d_logits: Callable[[Tensor, slice, slice], Tensor],
        gradients: list[Tensor],
    ) -> list[Tensor]:
        """Fill in `blank_gradients`, given the gradient of each tile from its logits and place."""
        (token_spans, word_spans), (d_hidden, d_weight, d_bias) = tiles, gradients
        # Words outermost: a half-precision weight's gradient is summed in float32, slice by slice.
        for words in word_spans:
            weight, d_words = self._weight[words].to(self._factor), None
            for span in token_spans:
                tile, tanh = self._capped(span, words, weight)
                grad = d_logits(tile, span, words)
                if tanh is not None:
                    grad *= 1 - tanh.square_()
                if d_bias.numel():
                    d_bias[words] += grad.sum(0)
                grad = grad.to(self._factor)
                if d_hidden.numel():
                    _add_product(d_hidden[span], grad, weight, self._result)
                if d_weight.numel():
                    d_words = _add_product(d_words, grad.T, self._inputs[span], self._result)
            if d_weight.numel():
                d_weight[words] = 0 if d_words is None else d_words
        return gradients

    def _capped(self, span: slice, words: slice, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """A tile's logits, and the tanh that capped them."""
        tile = _product(self._inputs[span], weight.T, self._result)
        if self._bias is not None:
            tile = widen(tile).add_(self._bias[words])
        if self._softcap is None:
            return tile, None
        tanh = widen(tile).div_(self._softcap).tanh_()
        if self._bias is None:
            return self._softcap * tanh, tanh
        return (self._softcap * tanh).masked_fill_(self._bias[words].isneginf(), -math.inf), tanh


def _locate(ids: Tensor, words: slice, width: int) -> tuple[Tensor, Tensor]:
    """Each token's column in a tile, and whether it lies in that tile at all."""
    offset = ids - words.start
    column = offset.clamp(0, width - 1)
    return column, column == offset


def tile_spans(
    hidden: Tensor, weight: Tensor, gpu_logits: int = GPU_LOGITS
) -> tuple[list[slice], list[slice]]:
    tokens, words = _CPU_TOKENS, _CPU_WORDS
    if not hidden.is_cpu:
        # The gradient of a tile's weights is a temporary too, with a row for each feature.
        rows = max(min(len(hidden), _GPU_TOKENS), hidden.shape[1], 1)
        # Tensor cores want rows of the tile that start at a round address.
        tokens, words = _GPU_TOKENS, math.ceil(gpu_logits / rows / 128) * 128
    return spans(len(hidden), tokens), spans(len(weight), words)


def blank_summary(hidden: Tensor, *arguments: Any) -> Tensor:
    return hidden.new_empty(4, hidden.shape[0], 1, dtype=_wide(arguments[-1] or hidden.dtype))


@opaque(blank_summary)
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
    head = Head(hidden, weight, bias, softcap, compute_dtype)
    summary = blank_summary(hidden, compute_dtype)
    token_spans, word_spans = tile_spans(hidden, weight)
    for span in token_spans:
        picked, tiles = summary[-1, span], []
        for words in word_spans:
            tile = head.logits(span, words)
            column, inside = _locate(ids[span], words, tile.shape[1])
            picked = torch.where(inside, tile.gather(-1, column), picked)
            tiles.append(summarize(tile, divisor, with_entropy))
        summary[:, span] = torch.stack([*merge(tiles, divisor), picked])
    return summary


def blank_gradients(
    needs: list[bool], slope: Tensor, hidden: Tensor, weight: Tensor, *_: Any
) -> list[Tensor]:
    """For `hidden`, `weight` and `bias`; with no entries where `needs` is False."""
    return [
        slope.new_zeros(hidden.shape if needs[0] else 0),
        weight.new_empty(weight.shape if needs[1] else 0),
        slope.new_zeros(weight.shape[0] if needs[2] else 0),
    ]


@opaque(blank_gradients)
def head_gradients(
    needs: list[bool],
    slope: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    divisor: float,
    with_entropy: bool,
    softcap: float | None,
    compute_dtype: torch.dtype | None,
) -> list[Tensor]:
    """From a stacked `Slope`. The masked rows of `hidden` must be finite."""

    def d_logits(tile: Tensor, span: slice, words: slice) -> Tensor:
        part = Slope(*slope[:, span])
        column, inside = _locate(ids[span], words, tile.shape[1])
        grad = part.dense(tile, divisor, with_entropy)
        return grad.scatter_add_(-1, column, torch.where(inside, part.pick, 0))

    head = Head(hidden, weight, bias, softcap, compute_dtype)
    gradients = blank_gradients(needs, slope, hidden, weight)
    return head.backward(tile_spans(hidden, weight), d_logits, gradients)
