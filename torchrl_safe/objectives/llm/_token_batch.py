"""Reading a language model's tensordict: its entries, lined up with the tokens and cleared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from ...functional import token_log_probs
from ...functional._checks import check_broadcast
from ...functional._mask import Mask, as_bool, widen
from ...functional._sequences import Sequences
from ...functional.tokens._log_probs import check_aligned, check_token_mask
from ...masking._entries import path, require
from ...masking._validity import Validity, pad_right, with_ndim

OTHER_POLICIES = ("old_log_prob", "ref_log_prob", "sampler_log_prob")


class TokenBatch:
    """The entries of `data`, asked for by their names in `keys`.

    A token counts if the `mask` entry and `valid` both say so. Those of `mask_keys` that hold
    floats weight it further. What is `stored` is read in place of the entry of that name.
    """

    def __init__(
        self,
        data: TensorDictBase,
        keys: Any,
        valid: Validity,
        mask_keys: Sequence[NestedKey],
        stored: dict[str, Tensor],
    ) -> None:
        self._data, self._keys, self._stored = data, keys, stored
        if self.has("logits"):
            self._like = self._entry("tokens")
            check_aligned("logits", self._entry("logits"), self._like)
            _check_live(self._entry("logits"), data.get(keys.log_prob, None))
        else:
            remedy = f"Add it, or add {keys.logits!r} and {keys.tokens!r}."
            self._like = require(data, keys.log_prob, "log_prob", remedy)
            _check_apart(keys, stored)
        self.shape = self._like.shape

        mask = valid.clear(self._mask_entry("mask"))
        for key in mask_keys:
            if (weight := data.get(key)).is_floating_point():
                mask = valid.clear(mask * with_ndim(weight, mask.ndim))
        self.mask = Mask.parse(mask, self._like, "tokens", valid.group)
        segment_ids = self._per_token("segment_ids") if self.has("segment_ids") else None
        self.sequences = Sequences.parse(self.mask, segment_ids, self._like)

    def has(self, name: str) -> bool:
        return name in self._stored or self._data.get(getattr(self._keys, name), None) is not None

    def scores(self, temperature: float, with_entropy: bool) -> tuple[Tensor, Tensor | None]:
        """The current policy's log-probs, and its entropy if that is asked for or at hand."""
        if not self.has("logits"):
            with_entropy = with_entropy or (self.has("entropy") and self._is_per_token("entropy"))
            return self.mask.clear(self._like), self._per_token("entropy") if with_entropy else None
        scores = token_log_probs(
            self._entry("logits"),
            self._like,
            self.mask.keep,
            temperature=temperature,
            with_entropy=with_entropy,
        )
        return scores if with_entropy else (scores, None)

    def fixed(self, name: str) -> Tensor:
        """An entry for each token, without a gradient."""
        return self.mask.clear(widen(self._per_token(name).detach()))

    def spread(self, name: str) -> Tensor:
        """`fixed`, for an entry that may have one value for all the tokens of a row."""
        entry = per_row_or_token(name, self._entry(name).detach(), self.shape)
        return self.mask.clear(widen(entry))

    def is_per_row(self, name: str) -> bool:
        return _is_per_row(self._entry(name), self.shape)

    def scored_by_sampler(self) -> Mask:
        """The tokens that count and have a log-prob from the sampler."""
        if not self.has("sampler_mask"):
            return self.mask
        scored = Mask(as_bool(self.mask.clear(self._mask_entry("sampler_mask")), "sampler_mask"))
        weight = None if self.mask.weight is None else scored.clear(self.mask.weight)
        return Mask(scored.keep, weight, self.mask.group)

    def _entry(self, name: str) -> Tensor:
        if name in self._stored:
            return self._stored[name]
        return require(self._data, getattr(self._keys, name), name)

    def _is_per_token(self, name: str) -> bool:
        return self._entry(name).shape in (self.shape, (*self.shape, 1))

    def _per_token(self, name: str) -> Tensor:
        return per_token(name, self._entry(name), self.shape)

    def _mask_entry(self, name: str) -> Tensor:
        mask, shape = self._entry(name), self.shape
        if mask.shape == (*shape, 1):
            mask = mask.squeeze(-1)
        if self._data.batch_dims and mask.ndim < len(shape):
            mask = pad_right(mask, len(shape))
        if name == "mask":
            check_token_mask(mask, shape)
        else:
            check_broadcast(name, mask, shape, "the tokens")
        return mask.expand(shape)


def per_token(name: str, entry: Tensor, shape: torch.Size) -> Tensor:
    """An entry in the tokens' `shape`, without TorchRL's trailing dimension of size 1."""
    if entry.shape not in (shape, (*shape, 1)):
        raise ValueError(
            f"`{name}` has shape {tuple(entry.shape)}, but the tokens have shape "
            f"{tuple(shape)}. It needs an entry for each; if they are off by one, shift both alike."
        )
    return entry.reshape(shape)


def per_row_or_token(name: str, entry: Tensor, shape: torch.Size) -> Tensor:
    """An entry with one value for each row, or for each token, that broadcasts to `shape`."""
    if _is_per_row(entry, shape):
        return with_ndim(entry, len(shape))
    return per_token(name, entry, shape)


def _is_per_row(entry: Tensor, shape: torch.Size) -> bool:
    rows = shape[:-1]
    return entry.shape in (rows, (*rows, 1), (*rows, 1, 1))


def _check_live(logits: Tensor, log_prob: Tensor | None) -> None:
    if log_prob is not None and log_prob.requires_grad and not logits.requires_grad:
        raise ValueError(
            "`logits` is read in place of `log_prob`, but only `log_prob` requires grad. "
            "Drop the rollout's `logits`, or point set_keys(logits=...) elsewhere."
        )


def _check_apart(keys: Any, stored: dict[str, Tensor]) -> None:
    for name in OTHER_POLICIES:
        if name not in stored and path(getattr(keys, name)) == path(keys.log_prob):
            raise ValueError(
                f"`{name}` and `log_prob` are both {keys.log_prob!r}, so the policy would be "
                "compared with itself. Store them under two keys, or store the first and give the "
                "loss an `actor_network` that writes the second."
            )
