"""Log-probs and entropies of a language model's tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .._checks import assert_async, broadcasts_to, check_floating, check_integer, check_tensor
from .._logits import default_floor, temperature_divisor
from .._mask import Mask, as_bool
from ._kernels import FromHidden, FromLogits, HeadOptions

_COMPUTE_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


@overload
def token_log_probs(
    logits: Tensor,
    tokens: Tensor,
    mask: Tensor | None = ...,
    *,
    temperature: float = ...,
    with_entropy: Literal[False] = ...,
) -> Tensor: ...
@overload
def token_log_probs(
    logits: Tensor,
    tokens: Tensor,
    mask: Tensor | None = ...,
    *,
    temperature: float = ...,
    with_entropy: bool,
) -> Any: ...
def token_log_probs(
    logits: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    temperature: float = 1.0,
    with_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The log-prob of each token, with temporaries of a fixed size.

    As in `MaskedCategorical`, a logit of -inf rules its token out, and a token that is ruled out
    gets the floor. The results can be differentiated once, and a second derivative raises.

    Args:
        logits: `[..., T, vocabulary]`. Position `t` scores `tokens[..., t]`: nothing is shifted.
        tokens: `[..., T]` ids. A masked position may hold any id.
        mask: Broadcasts to `tokens`. The results are 0 where it is 0, and are not scaled by it.
        temperature: Divides the logits; 0 (greedy decoding) leaves them as they are.
        with_entropy: Return `(log_probs, entropy)`.
    """
    check_aligned("logits", logits, tokens)
    check_devices("logits", logits, tokens=tokens)
    size = logits.shape[-1]
    live, ids = _read_tokens(tokens, mask, size)
    divisor = temperature_divisor(temperature)
    results = FromLogits.apply(logits, ids, live, divisor, with_entropy)
    return _finish(results, size, with_entropy)


def token_log_probs_from_hidden(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    with_entropy: bool = False,
    softcap: float | None = None,
    compute_dtype: torch.dtype | None = None,
) -> Any:
    """`token_log_probs(hidden @ weight.T + bias, ...)` without ever holding those logits.

    They are made in tiles of a fixed size, and made again for the backward pass. Masked tokens are
    skipped, which waits for the device once. Under compilation or graph capture nothing waits, and
    they are worked on as zeros.

    Args:
        hidden: `[..., T, features]`, the input of the model's output layer.
        weight: `[vocabulary, features]`, that layer's weight.
        tokens: `[..., T]` ids.
        mask: As in `token_log_probs`.
        bias: `[vocabulary]`; -inf rules a token out, under `softcap` too.
        temperature: As in `token_log_probs`.
        with_entropy: Return `(log_probs, entropy)`.
        softcap: Turns the logits into `softcap·tanh(logits / softcap)`, before the temperature.
        compute_dtype: That of the matrix products, whatever autocast says. By default they are
            summed in float32, or float64 if `hidden` is; on a GPU, bfloat16 inputs then still run
            on tensor cores. The softmax and the results are never below float32.
    """
    check_aligned("hidden", hidden, tokens)
    check_head(hidden, weight, bias, softcap, compute_dtype)
    check_devices("hidden", hidden, tokens=tokens)
    options = HeadOptions(temperature_divisor(temperature), with_entropy, softcap, compute_dtype)
    live, ids = _read_tokens(tokens, mask, weight.shape[0])

    def score(live: Tensor, rows: Tensor, ids: Tensor) -> Sequence[Tensor]:
        return FromHidden.apply(rows, weight, bias, ids, live, options)[:2]

    results = on_live_rows(score, live, hidden, ids, may_skip=mask is not None)
    return _finish(results, weight.shape[0], with_entropy)


def on_live_rows(
    function: Callable[..., Sequence[Tensor]], live: Tensor, *inputs: Tensor, may_skip: bool
) -> list[Tensor]:
    """`function(live, *inputs)` on flat rows, of which the masked ones are left out or zeros.

    `live` and each result are `[..., T, 1]`.
    """
    flat, *rows = (x.reshape(live.numel(), x.shape[-1]) for x in (live, *inputs))
    if not may_skip or _needs_static_shapes(live):
        return [x.view(live.shape) for x in function(flat, *map(Mask(flat).clear, rows))]
    kept = flat.squeeze(-1).nonzero().squeeze(-1)
    packed = function(*(x.index_select(0, kept) for x in (flat, *rows)))
    return [x.new_zeros(flat.shape).index_copy(0, kept, x).view(live.shape) for x in packed]


def _needs_static_shapes(x: Tensor) -> bool:
    """Whether the values of `x` are unknown, or a graph is being recorded for other values."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta:
        return True
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def check_aligned(name: str, values: Tensor, tokens: Tensor) -> None:
    check_floating(name, values)
    check_integer("tokens", tokens)
    if values.ndim == 0 or values.shape[:-1] != tokens.shape:
        raise ValueError(
            f"`tokens` has shape {tuple(tokens.shape)}, but `{name}` of shape "
            f"{tuple(values.shape)} needs {tuple(values.shape[:-1])}. Nothing is shifted for you: "
            f"if they are off by one, pass {name}[:, :-1] and tokens[:, 1:]."
        )


def check_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    softcap: float | None,
    dtype: torch.dtype | None,
    whose: str = "",
) -> None:
    """`whose` starts the names of the arguments."""
    check_floating(f"{whose}hidden", hidden)
    check_floating(f"{whose}weight", weight)
    features = hidden.shape[-1] if hidden.ndim else "features"
    if weight.ndim != 2 or weight.shape[1] != features:
        raise ValueError(
            f"`{whose}weight` must have shape (vocabulary, {features}) to match `{whose}hidden`, "
            f"found {tuple(weight.shape)}."
        )
    if bias is not None:
        check_floating(f"{whose}bias", bias)
        if bias.shape != weight.shape[:1]:
            raise ValueError(
                f"`{whose}bias` must have shape ({weight.shape[0]},), found {tuple(bias.shape)}."
            )
    check_devices(f"{whose}hidden", hidden, **{f"{whose}weight": weight, f"{whose}bias": bias})
    name = f"{whose}softcap"
    if isinstance(softcap, Tensor):
        raise TypeError(f"`{name}` must be a number, found a tensor. Pass float({name}).")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"`{name}` must be a finite positive number or None, found {softcap}.")
    if dtype is not None and dtype not in _COMPUTE_DTYPES:
        raise TypeError(f"`compute_dtype` must be one of {_COMPUTE_DTYPES}, found {dtype!r}.")


def check_devices(name: str, data: Tensor, **others: Tensor | None) -> None:
    """PyTorch lets a meta tensor into some operations, and leaves their results unwritten."""
    for other, x in others.items():
        if x is not None and x.device != data.device:
            raise ValueError(
                f"`{other}` is on {x.device}, but `{name}` is on {data.device}. Move it there. "
                "A layer that was offloaded is on meta until it is loaded."
            )


def check_token_mask(mask: Tensor, shape: torch.Size) -> None:
    check_tensor("mask", mask)
    if not broadcasts_to(mask.shape, shape):
        raise ValueError(
            f"`mask` has shape {tuple(mask.shape)}, but the tokens have shape {tuple(shape)}. It "
            "needs an entry for every token that is scored, not for the prompt or the completion "
            "only, and the same shift as the tokens."
        )


def live_tokens(mask: Tensor | None, tokens: Tensor, vocabulary: int) -> Tensor:
    if vocabulary == 0:
        raise ValueError("The vocabulary must have at least one token, found 0.")
    if mask is None:
        return torch.ones_like(tokens, dtype=torch.bool)
    check_token_mask(mask, tokens.shape)
    return as_bool(mask).expand_as(tokens).clone()  # the backward pass reads it


def _read_tokens(tokens: Tensor, mask: Tensor | None, size: int) -> tuple[Tensor, Tensor]:
    """Which positions count, and ids that are safe to index with; both `[..., T, 1]`."""
    live = live_tokens(mask, tokens, size)
    ids = Mask(live).clear(tokens.long())
    assert_async(
        (ids >= 0) & (ids < size),
        "`tokens` holds an id outside the vocabulary at a position that counts. "
        "If -100 marks what to ignore, pass `mask=tokens != -100`.",
    )
    return live.unsqueeze(-1), ids.unsqueeze(-1)


def _finish(results: Any, size: int, with_entropy: bool) -> Tensor | tuple[Tensor, Tensor]:
    log_prob, entropy = results[0].squeeze(-1), results[1].squeeze(-1)
    log_prob = log_prob.masked_fill(log_prob.isneginf(), default_floor(size))
    return (log_prob, entropy) if with_entropy else log_prob
