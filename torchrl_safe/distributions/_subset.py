"""A distribution over `k` different legal actions, in order."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from .._public import public
from ..functional._checks import check_integer
from ..functional._logits import perturbed, ranked
from ._arguments import OMITTED, check_parts
from ._categorical import MaskedCategorical


class Picks(NamedTuple):
    """The distributions of an action's picks, each given those before it.

    The actions that are never picked keep their odds among themselves throughout. So they need
    one softmax, `rest`, and each of the `k` `steps` sees them as one more action, its last.
    """

    steps: MaskedCategorical  # [..., k] rows over k + 1 actions; step j chose action j
    rest: MaskedCategorical

    def total(self, of_steps: Tensor, of_rest: Tensor) -> Tensor:
        """The chain rule of entropy and KL, summed over the steps."""
        return (of_steps + self.steps.probs[..., -1] * of_rest.unsqueeze(-1)).sum(-1)


@public
class MaskedSubset(Distribution):
    """`k` different legal actions, in order (Plackett 1975; Luce 1959).

    Each pick is a `MaskedCategorical` over the actions that are left. An action is `[..., k]`
    indices, with one joint log-prob. A row with fewer than `k` legal actions ends in -1s, and what
    an action holds in those places is never read. Scoring a row costs `actions + k²` operations.

    Args:
        logits: `[..., actions]` unnormalised log-probs of the first pick.
        k: How many actions to pick, at most `actions`.
        mask: Broadcasts to `logits`; non-zero means legal. By default every action is.

    Attributes:
        empty: Which rows have no legal action.
    """

    arg_constraints = {}  # noqa: RUF012 - torch declares it for instances

    def __init__(self, logits: Tensor, *, k: int, mask: Tensor | None = OMITTED) -> None:
        self._first = MaskedCategorical(logits, mask=mask)
        self.k, self.empty = _read_k(k, logits.shape[-1]), self._first.empty
        count = (self._first._scores != -math.inf).sum(-1).masked_fill(self.empty, 0)
        # Which of the [..., k] places still have a legal action to choose from.
        self._has_pick = torch.arange(self.k, device=count.device) < count.unsqueeze(-1)
        super().__init__(self.empty.shape, torch.Size([self.k]), validate_args=False)

    @property
    def logits(self) -> Tensor:
        """The first pick's log-probs, raised to the floor."""
        return self._first.logits

    @property
    def probs(self) -> Tensor:
        """The first pick's probabilities."""
        return self._first.probs

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.independent(
            constraints.integer_interval(-1, self._first.num_samples - 1), 1
        )

    @property
    def mode(self) -> Tensor:
        """The `k` most likely actions, best first; in a tie, the first of them."""
        return self._trimmed(ranked(self._first._scores, self.k, break_ties=True))

    @property
    def deterministic_sample(self) -> Tensor:
        return self.mode

    def sample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """Draw `[*sample_shape, *batch_shape, k]` actions, by Gumbel top-k (Kool et al. 2019)."""
        shape = () if sample_shape is None else tuple(sample_shape)
        return self._trimmed(ranked(perturbed(self._first._log_probs, shape), self.k))

    def log_prob(self, value: Tensor) -> Tensor:
        """The sum over the picks. One that is illegal, or repeats another, adds the floor."""
        steps = self._picks(value).steps
        each = steps.log_prob(torch.arange(self.k, device=value.device))
        return torch.where(self._has_pick, each, 0).sum(-1)

    def entropy(self, value: Tensor | None = None) -> Tensor:
        """An estimate: the sum of each pick's exact entropy, given the earlier picks of `value`.

        By default `value` is a new sample, and the estimate is unbiased. Its gradient holds the
        earlier picks fixed.
        """
        picks = self._picks(self.sample() if value is None else value)
        return picks.total(picks.steps.entropy(), picks.rest.entropy())

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> MaskedSubset:
        """The same distribution, repeated over a larger batch."""
        new = copy.copy(self)
        new._first = self._first.expand(batch_shape)
        new._batch_shape, new.empty = new._first.batch_shape, new._first.empty
        return new

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={tuple(self._batch_shape)}, k={self.k})"

    def _trimmed(self, value: Tensor) -> Tensor:
        return torch.where(self._has_pick, value, -1)

    def _picks(self, value: Tensor) -> Picks:
        check_integer("value", value)
        check_parts(value, self, "pick")
        value, first = self._trimmed(value.long()), self._first
        scores = first._scores.expand(*value.shape[:-1], -1)

        slots = value.clamp(0, first.num_samples - 1)
        is_repeat = (value.unsqueeze(-1) == value.unsqueeze(-2)).tril(-1).any(-1)
        is_void = (slots != value) | is_repeat
        picked = scores.gather(-1, slots).masked_fill(is_void, -math.inf)
        strikes = torch.zeros_like(picked).masked_fill(~is_void, -math.inf)
        rest = MaskedCategorical(scores.scatter_add(-1, slots, strikes))
        # The rest's logsumexp, read off its softmax: a second `exp` would double the time.
        top = rest._scores.detach().max(-1, True).indices
        lump = rest._scores.gather(-1, top) - rest._log_probs.gather(-1, top)
        lump = lump.masked_fill(rest.empty.unsqueeze(-1), -math.inf)

        table = torch.cat([picked, lump], -1).unsqueeze(-2).expand(*value.shape, -1)
        is_left = value.new_ones(self.k, self.k + 1, dtype=torch.bool).triu()
        is_left = is_left & self._has_pick.unsqueeze(-1)
        return Picks(MaskedCategorical(table, mask=is_left, floor=first.floor), rest)


def _read_k(k: int, actions: int) -> int:
    try:
        k = operator.index(k)
    except TypeError:
        raise TypeError(f"`k` must be an integer, found {k!r}.") from None
    if not 1 <= k <= actions:
        raise ValueError(f"`k` must be between 1 and the {actions} actions of `logits`, found {k}.")
    return k
