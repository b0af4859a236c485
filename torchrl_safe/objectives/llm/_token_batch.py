"""Reading a language model's tensordict: its entries, lined up with the tokens and cleared."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from ...data._alignment import any_within, by_row, pad_right, with_ndim
from ...data._entries import leaves
from ...data._keys import require
from ...data._validity import Validity
from ...functional import token_log_probs
from ...functional._checks import check_broadcast
from ...functional._mask import Mask, as_bool, widen
from ...functional._sequences import Sequences
from ...functional._tokens import check_aligned, check_token_mask


class TokenBatch:
    """The entries of `data`, asked for by their names in `keys`.

    A token counts if the `mask` entry and `valid` both say so. Those of `mask_keys` that hold
    floats weight it further.
    """

    def __init__(
        self, data: TensorDictBase, keys: Any, valid: Validity, mask_keys: Sequence[NestedKey]
    ) -> None:
        self._data, self._keys = data, keys
        if self.has("logits"):
            self._like = self._entry("tokens")
            check_aligned("logits", self._entry("logits"), self._like)
            _check_live(self._entry("logits"), data.get(keys.log_prob, None))
        else:
            remedy = f"Add it, or add {keys.logits!r} and {keys.tokens!r}."
            self._like = require(data, keys.log_prob, "log_prob", remedy)

        mask = valid.clear(self._mask_entry("mask"))
        for key in mask_keys:
            if (weight := data.get(key)).is_floating_point():
                mask = valid.clear(mask * with_ndim(weight, mask.ndim))
        self.mask = Mask.parse(mask, self._like, "tokens", valid.group)
        is_packed = self.has("segment_ids") and not self._is_per_row("segment_ids")
        segment_ids = self._per_token("segment_ids") if is_packed else None
        self.sequences = Sequences.parse(self.mask, segment_ids, self._like)

    def has(self, name: str) -> bool:
        return self._data.get(getattr(self._keys, name), None) is not None

    def scores(self, temperature: float, with_entropy: bool) -> tuple[Tensor, Tensor | None]:
        """The current policy's log-probs, and its entropy if that is asked for."""
        if not self.has("logits"):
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

    def advantage(self) -> tuple[Tensor, bool]:
        """One for each token, and whether the entry has one for each row only."""
        if not self._is_per_row("advantage"):
            return self.fixed("advantage"), False
        advantage = with_ndim(self._entry("advantage").detach(), self._like.ndim)
        return self.mask.clear(widen(advantage)), True

    def scored_by_sampler(self) -> Mask:
        """The tokens that count and have a log-prob from the sampler."""
        if not self.has("sampler_mask"):
            return self.mask
        scored = Mask(as_bool(self.mask.clear(self._mask_entry("sampler_mask")), "sampler_mask"))
        weight = None if self.mask.weight is None else scored.clear(self.mask.weight)
        return Mask(scored.keep, weight, self.mask.group)

    def _entry(self, name: str) -> Tensor:
        return require(self._data, getattr(self._keys, name), name)

    def _is_per_row(self, name: str) -> bool:
        rows = self._like.shape[:-1]
        return self._entry(name).shape in (rows, (*rows, 1))

    def _per_token(self, name: str) -> Tensor:
        entry, shape = self._entry(name), self._like.shape
        if entry.shape not in (shape, (*shape, 1)):
            raise ValueError(
                f"`{name}` has shape {tuple(entry.shape)}, but the tokens have shape "
                f"{tuple(shape)}. If they are off by one, shift both alike."
            )
        return entry.reshape(shape)

    def _mask_entry(self, name: str) -> Tensor:
        mask, shape = self._entry(name), self._like.shape
        if mask.shape == (*shape, 1):
            mask = mask.squeeze(-1)
        if self._data.batch_dims and mask.ndim < len(shape):
            mask = pad_right(mask, len(shape))
        if name == "mask":
            check_token_mask(mask, shape)
        else:
            check_broadcast(name, mask, shape, "the tokens")
        return mask.expand(shape)


def without_masked_rows(
    data: TensorDictBase, keys: Any, valid: Validity, in_keys: Sequence[NestedKey]
) -> TensorDictBase:
    """A shallow copy of `data`, with `in_keys` filled in the rows that `valid` masks whole.

    In any other row, a masked token may be context for one that counts.
    """
    assert valid.keep is not None
    rows = any_within(valid.keep, _row_dims(data, keys))
    inputs = replace(valid, keep=rows).inputs(data, keys=in_keys)
    if valid.fill == "copy":
        # With no row to copy, integers were given 0, which as an attention mask can make NaN.
        has_row = Mask(rows.any())
        for leaf in leaves(inputs, in_keys):
            leaf.replace(by_row(lambda x, _: has_row.clear(x, 1), leaf.tensor, rows))
    return inputs


def _row_dims(data: TensorDictBase, keys: Any) -> int:
    """How many dimensions come before the tokens', which may itself be a batch dimension."""
    old: Tensor | None = data.get(keys.old_log_prob, None)
    if old is None:  # the actor writes it
        return min(data.batch_dims, 1)
    return max(old.ndim - 1 - (old.ndim > 2 and old.shape[-1] == 1), 0)


def _check_live(logits: Tensor, log_prob: Tensor | None) -> None:
    if log_prob is not None and log_prob.requires_grad and not logits.requires_grad:
        raise ValueError(
            "`logits` is read in place of `log_prob`, but only `log_prob` requires grad. "
            "Drop the rollout's `logits`, or point set_keys(logits=...) elsewhere."
        )
