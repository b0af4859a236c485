"""Log-probs and entropies of a language model's tokens."""

from __future__ import annotations

from typing import Any, Literal, overload

import torch
from torch import Tensor

from ._checks import assert_async, broadcasts_to, check_floating, check_integer, check_tensor
from ._logits import default_floor, temperature_divisor
from ._mask import Mask, as_bool
from ._token_kernels import FromHidden, FromLogits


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
    """The log-prob of each token, with no temporary the size of the logits.

    As in `MaskedCategorical`, a logit of -inf rules its token out, and a token that is ruled out
    gets the floor. The results can be differentiated once.

    Args:
        logits: `[..., T, vocabulary]`. Position `t` scores `tokens[..., t]`: nothing is shifted.
        tokens: `[..., T]` ids. A masked position may hold any id.
        mask: Broadcasts to `tokens`. The results are 0 where it is 0, and are not scaled by it.
        temperature: Divides the logits; 0 (greedy decoding) leaves them as they are.
        with_entropy: Return `(log_probs, entropy)`.
    """
    check_aligned("logits", logits, tokens)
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
) -> Any:
    """`token_log_probs(hidden @ weight.T + bias, ...)` without ever holding those logits.

    They are made in tiles of a fixed size, in float32 or wider, and made again for the backward
    pass.

    Args:
        hidden: `[..., T, features]`, the input of the model's output layer.
        weight: `[vocabulary, features]`, that layer's weight.
        tokens: `[..., T]` ids.
        mask: As in `token_log_probs`.
        bias: `[vocabulary]`; -inf rules a token out.
        temperature: As in `token_log_probs`.
        with_entropy: Return `(log_probs, entropy)`.
    """
    check_aligned("hidden", hidden, tokens)
    _check_head(weight, bias, hidden.shape[-1])
    size = weight.shape[0]
    live, ids = _read_tokens(tokens, mask, size)
    divisor = temperature_divisor(temperature)
    rows = Mask(live).clear(hidden).reshape(-1, hidden.shape[-1])
    results = FromHidden.apply(
        rows, weight, bias, ids.reshape(-1, 1), live.reshape(-1, 1), divisor, with_entropy
    )
    return _finish([x.view(ids.shape) for x in results[:2]], size, with_entropy)


def check_aligned(name: str, values: Tensor, tokens: Tensor) -> None:
    check_floating(name, values)
    check_integer("tokens", tokens)
    if values.ndim == 0 or values.shape[:-1] != tokens.shape:
        raise ValueError(
            f"`tokens` has shape {tuple(tokens.shape)}, but `{name}` of shape "
            f"{tuple(values.shape)} needs {tuple(values.shape[:-1])}. Nothing is shifted for you: "
            f"if they are off by one, pass {name}[:, :-1] and tokens[:, 1:]."
        )


def _check_head(weight: Tensor, bias: Tensor | None, features: int) -> None:
    check_floating("weight", weight)
    if weight.ndim != 2 or weight.shape[1] != features:
        raise ValueError(
            f"`weight` must have shape (vocabulary, {features}) to match `hidden`, "
            f"found {tuple(weight.shape)}."
        )
    if bias is not None:
        check_floating("bias", bias)
        if bias.shape != weight.shape[:1]:
            raise ValueError(
                f"`bias` must have shape ({weight.shape[0]},), found {tuple(bias.shape)}."
            )


def check_token_mask(mask: Tensor, shape: torch.Size) -> None:
    check_tensor("mask", mask)
    if not broadcasts_to(mask.shape, shape):
        raise ValueError(
            f"`mask` has shape {tuple(mask.shape)}, but the tokens have shape {tuple(shape)}. It "
            "needs an entry for every token that is scored, not for the prompt or the completion "
            "only, and the same shift as the tokens."
        )


def _read_tokens(tokens: Tensor, mask: Tensor | None, size: int) -> tuple[Tensor, Tensor]:
    """Which positions count, and ids that are safe to index with; both `[..., T, 1]`."""
    if size == 0:
        raise ValueError("The vocabulary must have at least one token, found 0.")
    if mask is None:
        live = torch.ones_like(tokens, dtype=torch.bool)
    else:
        check_token_mask(mask, tokens.shape)
        live = as_bool(mask).expand_as(tokens)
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
