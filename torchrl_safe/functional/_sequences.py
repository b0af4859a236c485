"""Which tokens make up a sequence: a row, or a segment of a packed row."""

from __future__ import annotations

import torch
from torch import Tensor

from ._checks import check_integer
from ._mask import Mask, divide_or_zero
from ._scan import discounted_sums


class Sequences:
    """The rows of `[..., T]` tokens, of which `tokens` says which count.

    A result for each sequence broadcasts to the tokens, and is of this rank alone.
    """

    def __init__(self, tokens: Mask, like: Tensor) -> None:
        self.tokens = tokens
        self._keep = counted_positions(tokens, like)

    @staticmethod
    def parse(tokens: Mask, segment_ids: Tensor | None, like: Tensor) -> Sequences:
        """The sequences of data such as `like`, by a user's `segment_ids`."""
        if segment_ids is None:
            return Sequences(tokens, like)
        check_segment_ids(segment_ids, like)
        return _Segments(tokens, segment_ids)

    def once_each(self) -> Mask:
        """Keeps one entry of a result for each sequence that has a token."""
        return Mask(self._keep.any(-1, keepdim=True), group=self.tokens.group)

    def total(self, x: Tensor) -> Tensor:
        """`Σ x` over the tokens that count, whatever their weights."""
        return self._add_up(self.tokens.clear(x))

    def sum(self, x: Tensor) -> Tensor:
        return self._add_up(self.tokens.weigh(x))

    def mean(self, x: Tensor) -> Tensor:
        return divide_or_zero(self.sum(x), self.sum(torch.ones_like(x)))

    def evenly_weighted(self, like: Tensor) -> Mask:
        """The tokens, under weights that add up to 1 in each sequence."""
        weight = self.tokens.weigh(torch.ones_like(like))
        return Mask(self._keep, divide_or_zero(weight, self._add_up(weight)), self.tokens.group)

    def _add_up(self, x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True)


class _Segments(Sequences):
    """Sequences packed into rows. A result is repeated along its segment."""

    def __init__(self, tokens: Mask, segment_ids: Tensor) -> None:
        super().__init__(tokens, segment_ids)
        _, self._is_last = successors(self._keep, segment_ids)
        ended_before = (self._is_last.cumsum(-1) - self._is_last.long()).contiguous()
        self._start = torch.searchsorted(ended_before, ended_before)

    def once_each(self) -> Mask:
        return Mask(self._is_last, group=self.tokens.group)

    def _add_up(self, x: Tensor) -> Tensor:
        # Differences of one running sum would carry a segment's rounding, or NaN, into the next.
        return discounted_sums(x, ~self._is_last, -1).gather(-1, self._start)


def counted_positions(tokens: Mask, like: Tensor) -> Tensor:
    """The booleans of `tokens`, in the shape of `like`."""
    keep = tokens.keep_for(like)
    return torch.ones_like(like, dtype=torch.bool) if keep is None else keep.expand_as(like)


def successors(keep: Tensor, segment_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """The index of the next token that counts, and which tokens are the last of their sequence.

    Where no token follows, the index is that of the row's end.
    """
    length, seen = keep.shape[-1], keep.cumsum(-1).contiguous()
    following = torch.searchsorted(seen, seen, right=True)
    is_last = following == length
    following = following.clamp_max(length - 1)
    if segment_ids is not None:
        is_last = is_last | (segment_ids.gather(-1, following) != segment_ids)
    return following, keep & is_last


def check_segment_ids(segment_ids: Tensor, like: Tensor) -> None:
    check_integer("segment_ids", segment_ids)
    if segment_ids.shape != like.shape or not like.ndim:
        raise ValueError(
            f"`segment_ids` has shape {tuple(segment_ids.shape)}, but needs an id for each token "
            f"of [..., T] data, which has shape {tuple(like.shape)}. If they are off by one, shift "
            "both alike."
        )
