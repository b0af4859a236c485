"""One distribution over an action that has several discrete heads."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl

from .._public import public
from ..functional._checks import assert_async, check_floating
from ..functional._logits import (
    VANISHING,
    at_least,
    best,
    default_floor,
    draw,
    floored,
    legal_scores,
    zero_at_or_below,
)
from ..functional._mask import Mask, as_bool, widen
from ._arguments import OMITTED, check_parts, given, read_mask


@public
class MaskedMultiCategorical(Distribution):
    """A `MaskedCategorical` for each head of a `MultiDiscrete` action, with one joint log-prob.

    An action is `[..., heads]`. Samples and modes are taken head by head, so an unused head gets
    a legal action too.

    Args:
        logits: `[..., sum(nvec)]`, the heads side by side.
        nvec: The number of actions of each head.
        mask: Broadcasts to `logits`; non-zero means legal. By default every action is.
        uses: A `[nvec[0], heads]` table, whose row `k` says which heads matter when the first head
            chooses `k`. What an action holds for the others is never read. By default all matter.

    Attributes:
        empty: Which rows have no legal action in any head.
    """

    arg_constraints = {}  # noqa: RUF012 - torch declares it for instances

    def __init__(
        self,
        logits: Tensor,
        *,
        nvec: Sequence[int],
        mask: Tensor | None = OMITTED,
        uses: Tensor | None = None,
    ) -> None:
        check_floating("logits", logits)
        self.nvec = _read_nvec(nvec, logits.shape)
        self._uses = None if uses is None else _read_uses(uses, self.nvec, logits)
        legal = read_mask(given(mask)[0], logits.shape, nvec=self.nvec)
        scores, self.empty = legal_scores(widen(logits), legal)
        if self._uses is not None:
            scores = _without_unreachable_nan(scores, self.nvec, self._uses)
        self._heads = [legal_scores(head, None)[0] for head in scores.split(self.nvec, -1)]
        self._log_probs = torch.cat([head.log_softmax(-1) for head in self._heads], -1)
        super().__init__(self.empty.shape, torch.Size([len(self.nvec)]), validate_args=False)

    @property
    def logits(self) -> Tensor:
        """Each head's log-probs, raised to its floor, side by side."""
        heads = self._log_probs.split(self.nvec, -1)
        floors = map(default_floor, self.nvec)
        return torch.cat([floored(*pair) for pair in zip(heads, floors, strict=True)], -1)

    @property
    def probs(self) -> Tensor:
        """Each head's probabilities, side by side."""
        return torch.cat([head.softmax(-1) for head in self._heads], -1)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        last = torch.tensor(self.nvec, device=self.empty.device) - 1
        return constraints.independent(constraints.integer_interval(0, last), 1)

    @property
    def mode(self) -> Tensor:
        """Each head's most likely action, the first of them in a tie."""
        return torch.stack([best(head) for head in self._heads], -1)

    @property
    def deterministic_sample(self) -> Tensor:
        return self.mode

    def sample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """Draw legal actions, in the shape `[*sample_shape, *batch_shape, heads]`."""
        shape = () if sample_shape is None else tuple(sample_shape)
        return torch.stack([draw(head, shape, None) for head in self._heads], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        """The sum over the heads that `value` uses. An illegal index adds its head's floor."""
        remedy = " In TorchRL, make the environment with `categorical_action_encoding=True`."
        check_parts(value, self, "head", remedy)
        used = Mask(None if self._uses is None else _used_by(value[..., 0], self._uses))
        value = used.clear(value)
        log_probs = self._look_up(value.long())
        if value.is_floating_point():
            # The cast to an index would hide a NaN.
            log_probs = log_probs + torch.where(value.isfinite(), 0, math.nan).to(log_probs.dtype)
        return used.clear(log_probs).sum(-1)

    def entropy(self) -> Tensor:
        """The heads' entropies, each weighted by the chance that its head is used."""
        return -self._expectation(self._log_probs)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> MaskedMultiCategorical:
        """The same distribution, repeated over a larger batch."""
        new = copy.copy(self)
        new._batch_shape = torch.Size(batch_shape)
        new.empty = self.empty.expand(new._batch_shape)
        new._heads = [head.expand(*batch_shape, -1) for head in self._heads]
        new._log_probs = self._log_probs.expand(*batch_shape, -1)
        return new

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={tuple(self._batch_shape)}, nvec={self.nvec})"

    def _look_up(self, actions: Tensor) -> Tensor:
        """Each head's log-prob of its entry in `[..., heads]` actions."""
        # Filled in on the device: a copy from the host would wait for it.
        sizes = torch.stack([actions.new_full((), size) for size in self.nvec])
        starts = sizes.cumsum(0) - sizes
        found = torch.minimum(actions.clamp_min(0), sizes - 1)
        log_probs, slots = self._log_probs, starts + found
        if actions.shape[:-1] != self._batch_shape:
            shape = torch.broadcast_shapes(actions.shape[:-1], self._batch_shape)
            log_probs, slots = log_probs.expand(*shape, -1), slots.expand(*shape, -1)
        picked = log_probs.gather(-1, slots)
        return torch.where(picked.isneginf() | (found != actions), self._floors()[starts], picked)

    def _floors(self) -> Tensor:
        """At each action, the floor of its head."""
        return torch.cat([self._log_probs.new_full((n,), default_floor(n)) for n in self.nvec])

    def _expectation(self, values: Tensor) -> Tensor:
        """The mean of a sample's total, with `values` for each action of the heads that it uses."""
        # On the CPU `exp2` is much faster than `exp`, most of all where the result is 0.
        probs = (at_least(self._log_probs, VANISHING) / math.log(2)).exp2()
        # Where there is no mass a value is -inf, or large enough to overflow in the backward pass.
        probs, values = torch.broadcast_tensors(probs, values)
        terms = probs * zero_at_or_below(values, probs.detach().to(values.dtype), 0)
        if self._uses is None:
            return terms.sum(-1)
        chances = (probs[..., : self.nvec[0], None] * self._uses).sum(-2)
        means = torch.stack([head.sum(-1) for head in terms.split(self.nvec, -1)], -1)
        return (chances * means).sum(-1)


@register_kl(MaskedMultiCategorical, MaskedMultiCategorical)
def multi_kl(p: MaskedMultiCategorical, q: MaskedMultiCategorical) -> Tensor:
    """The heads' divergences, each weighted by the chance that `p` uses its head.

    Where `q` forbids an action that `p` has mass on, its floor stands in.
    """
    if p.nvec != q.nvec:
        raise ValueError(f"`p` and `q` must have the same `nvec`, found {p.nvec} and {q.nvec}.")
    tables = [dist._uses for dist in (p, q) if dist._uses is not None]
    if tables:
        # No table is the same as one that is all True.
        are_equal = tables[0] == tables[1] if len(tables) == 2 else tables[0]
        assert_async(are_equal, "`p` and `q` must have the same `uses`, found two tables.")
    log_q = torch.where(q._log_probs.isneginf(), q._floors(), q._log_probs)
    return p._expectation(p._log_probs - log_q)


def _used_by(choice: Tensor, uses: Tensor) -> Tensor:
    """The heads that matter after the first one's `choice`: it alone, if that is out of range."""
    index = choice.long()
    row = index.clamp(0, len(uses) - 1)
    is_first = torch.arange(uses.shape[1], device=uses.device) == 0
    return torch.where((row == index).unsqueeze(-1), torch.embedding(uses, row), is_first)


def _without_unreachable_nan(scores: Tensor, nvec: tuple[int, ...], uses: Tensor) -> Tensor:
    """A head that no legal choice uses is masked, but its weight of 0 would not stop a NaN."""
    choices, _ = legal_scores(scores[..., : nvec[0]].detach(), None)
    reachable = ((choices != -math.inf).unsqueeze(-1) & uses).any(-2).split(1, -1)
    counts = [head.expand(*head.shape[:-1], n) for head, n in zip(reachable, nvec, strict=True)]
    return Mask(torch.cat(counts, -1) | (scores < math.inf)).clear(scores)


def _read_nvec(nvec: Iterable[int], shape: torch.Size) -> tuple[int, ...]:
    try:
        sizes = tuple(operator.index(size) for size in nvec)
    except TypeError:
        raise TypeError(f"`nvec` must be a flat sequence of integers, found {nvec!r}.") from None
    if not sizes or min(sizes) < 1:
        raise ValueError(f"`nvec` needs one or more heads of one or more actions, found {sizes}.")
    if not shape or shape[-1] != sum(sizes):
        raise ValueError(
            f"`logits` needs a last dimension of sum(nvec) = {sum(sizes)}, found shape "
            f"{tuple(shape)}. Put the heads side by side."
        )
    return sizes


def _read_uses(uses: Tensor, nvec: tuple[int, ...], logits: Tensor) -> Tensor:
    table = as_bool(uses if isinstance(uses, Tensor) else torch.tensor(uses, device="cpu"), "uses")
    if table.shape != (nvec[0], len(nvec)):
        raise ValueError(
            f"`uses` must have shape {(nvec[0], len(nvec))}, a row for each action of the first "
            f"head and a column for each head, found {tuple(table.shape)}."
        )
    assert_async(
        table[:, 0], "`uses` holds False in its first column, but the first head always matters."
    )
    # An actor's `distribution_kwargs` do not follow it to its device.
    if torch.compiler.is_compiling() or logits.is_cpu or not table.is_cpu:
        return table.to(logits.device, non_blocking=not logits.is_cpu, copy=True)
    return _kept_on(logits.device, tuple(map(tuple, table.tolist())))


@functools.cache
def _kept_on(device: torch.device, rows: tuple[tuple[bool, ...], ...]) -> Tensor:
    """A graph cannot capture a copy from the host, and reads this one for as long as it lives."""
    with torch.inference_mode(False):
        return torch.tensor(rows, device="cpu").to(device, non_blocking=True)
