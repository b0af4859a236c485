"""Reading TorchRL's language-model wrappers, and the ragged batches that they write."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.modules.distributions import LLMMaskedCategorical
from torchrl.modules.llm import LLMWrapperBase, TransformersWrapper

from ...masking._entries import require

ATTENTION, ASSISTANT = ("masks", "all_attention_mask"), ("masks", "all_assistant_mask")
PROMPT = ("tokens", "prompt")
STRATEGIES = ("sft", "rlhf", "generic")


def entry(data: TensorDictBase, key: NestedKey) -> Any:
    """A tensor, a list of rows if they are ragged, or None."""
    try:
        return data.get(key, None)
    except RuntimeError:  # asking for a list at once warns wherever the entry is dense
        return data.get(key, as_list=True)


class Padder:
    """Reads the entries of one batch as dense tensors. Ragged ones must agree in their lengths."""

    def __init__(self) -> None:
        self._first: tuple[str, list[int]] | None = None

    def read(
        self, data: TensorDictBase, key: NestedKey, role: str, side: str = "left", value: float = 0
    ) -> Tensor:
        found = entry(data, key)
        rows = require(data, key, role) if found is None else found
        if isinstance(rows, Tensor) and not rows.is_nested:
            return rows
        for _ in range(data.batch_dims - 1):
            rows = [row for part in rows for row in part]
        rows = list(rows)
        if len({row.shape for row in rows}) == 1:
            return torch.stack(rows).unflatten(0, data.batch_size)
        self._check(role, [len(row) for row in rows])
        return _padded(rows, side, value).unflatten(0, data.batch_size)

    def masks(self, data: TensorDictBase, keys: list[NestedKey]) -> TensorDictBase:
        """Those of the validity masks at `keys` that `data` has."""
        found = [key for key in keys if entry(data, key) is not None]
        masks = {key: self.read(data, key, "loss_mask_key") for key in found}
        return TensorDict(masks, data.batch_size)

    def _check(self, role: str, lengths: list[int]) -> None:
        self._first = other, expected = self._first or (role, lengths)
        if lengths != expected:
            raise ValueError(
                f"The rows of `{role}` have the lengths {lengths}, but those of `{other}` have "
                f"{expected}. Compute both on the same tokens, the prompt's included."
            )


def _padded(rows: list[Tensor], side: str, value: float) -> Tensor:
    """As `pad_sequence`, whose backward pass copies the whole batch once for each row."""
    width, pieces = max(map(len, rows)), []
    for row in rows:
        padding = row.new_full((), value).expand(width - len(row), *row.shape[1:])
        pieces += [padding, row] if side == "left" else [row, padding]
    return torch.cat(pieces).unflatten(0, (len(rows), width))


def unpads(actor: Any) -> bool:
    """Whether it returns ragged rows, without the tokens that their attention masks leave out."""
    return isinstance(actor, LLMWrapperBase) and not actor.pad_output


def predicted(attended: Tensor) -> Tensor:
    """The tokens after a row's first, which a wrapper scores from padding or from zeros."""
    return attended & (attended.cumsum(-1) > 1)


class Scored(NamedTuple):
    """A language model's `[..., time, vocabulary]` logits, and what goes with each position."""

    logits: Tensor
    tokens: Tensor
    keep: Tensor
    # Where an end token passed for padding, so that the wrapper stores a log-prob of 0.
    hidden: Tensor | None = None


def run_actor(
    actor: Any, data: TensorDictBase, strategy: str | None, tokens_key: NestedKey, padder: Padder
) -> Scored:
    """Score the tokens, and keep those of one of `STRATEGIES`, or with None the model's own.

    The distribution's own methods are left alone: they read the masked logits, and copy them all.
    """
    if unpads(actor) and isinstance(data, TensorDict) and data.batch_dims:
        data = data.to_lazystack(0)  # only a stack has room for ragged logits
    dist, written = _distribution(actor, data, strategy or "sft")
    if not (isinstance(dist, LLMMaskedCategorical) and dist.position_level_masking):
        raise TypeError(
            "`actor_network` must be one of TorchRL's language-model wrappers, or have a "
            "`get_dist` that gives an LLMMaskedCategorical with a mask for each position; found "
            f"{type(actor if dist is None else dist).__name__}. TokenPPOLoss takes any other actor."
        )
    # Read only now, since a wrapper that tokenises a conversation writes its own tokens.
    tokens = padder.read(data, tokens_key, "action")
    is_wrapper = isinstance(actor, LLMWrapperBase)
    keep = predicted(dist.mask) if is_wrapper and strategy == "generic" else dist.mask
    hidden = None
    if strategy is None and is_wrapper:
        if entry(written, ASSISTANT) is not None:
            keep = keep & padder.read(written, ASSISTANT, "masks").bool()
        elif _pads_with_its_end_token(actor):
            keep, hidden = _with_end_tokens(actor, data, tokens, keep)
    if written is data or not unpads(actor):
        return Scored(dist.logits, tokens, keep, hidden)
    del dist  # its logits went through `pad_sequence`
    return Scored(padder.read(written, "logits", "logits"), tokens, keep, hidden)


def _pads_with_its_end_token(actor: Any) -> bool:
    if not isinstance(actor, TransformersWrapper):
        return False
    pad = getattr(actor.tokenizer, "pad_token_id", None)
    return pad is not None and pad == actor.tokenizer.eos_token_id


def _with_end_tokens(
    actor: Any, data: TensorDictBase, tokens: Tensor, keep: Tensor
) -> tuple[Tensor, Tensor]:
    """`keep` with the end tokens that the wrapper took for padding, and `Scored.hidden`.

    The model wrote each pad token of a response that does not follow an end token.
    """
    if unpads(actor) or actor.input_mode != "tokens":
        raise ValueError(
            "The tokenizer pads with its end token, which TransformersWrapper cuts out of a "
            'response unless it has input_mode="tokens" and pad_output=True. Give the wrappers '
            "those, or the tokenizer a pad token that the model never writes. If your rows do hold "
            'their end tokens, pass masking_strategy="sft".'
        )
    pad, config = actor.tokenizer.pad_token_id, getattr(actor.model, "generation_config", None)
    others = getattr(config, "eos_token_id", None) or []
    is_end = tokens == pad
    for token in [others] if isinstance(others, int) else others:
        is_end = is_end | (tokens == token)
    time = torch.arange(tokens.shape[-1], device=tokens.device)
    start, attended = data.get(PROMPT).shape[-1], data.get(ATTENTION).bool()
    goes_on = (time == start) | (keep & ~is_end).roll(1, -1)
    ends = (tokens == pad) & goes_on & (time >= start)
    return keep | ends, ~(attended & attended.roll(1, -1))


def _distribution(actor: Any, data: TensorDictBase, strategy: str) -> tuple[Any, TensorDictBase]:
    """What TorchRL's own loss asks its actor for, and the outputs that it was made from."""
    method = f"_get_{strategy}_dist"
    if not hasattr(actor, method):
        dist = actor.get_dist(data, logits_key="logits") if hasattr(actor, "get_dist") else None
        return dist, data
    if not isinstance(actor, TransformersWrapper):
        return getattr(actor, method)(data), data
    # The wrapper returns the distribution alone, so a shallow copy of it notes its outputs.
    twin = copy.copy(actor)
    outputs: list[TensorDictBase] = []

    def forward(*args: Any, **kwargs: Any) -> TensorDictBase:
        outputs[:] = [type(actor).forward(twin, *args, **kwargs)]
        return outputs[0]

    twin.forward, twin.out_keys = forward, list(actor.out_keys)
    return getattr(twin, method)(data), outputs.pop()
