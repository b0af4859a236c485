"""A categorical distribution over the legal actions."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.utils import lazy_property
from torchrl import modules

from .._public import public
from ..functional._checks import check_choice, check_tensor, sizes_clash
from ..functional._logits import (
    VANISHING,
    at_least,
    best,
    cool,
    draw,
    floored,
    legal_scores,
    zero_at_or_below,
)
from ..functional._mask import widen
from ._arguments import OMITTED, choose_floor, given, logits_or_probs, read_indices, read_mask


@public
class MaskedCategorical(modules.MaskedCategorical):
    """TorchRL's `MaskedCategorical`, normalised over the legal actions and finite everywhere.

    What an illegal action's logit holds is never read. A logit of -inf, or a prob of 0, also makes
    an action illegal. A row with no legal action acts as if only action 0 were legal. Half
    precision gives float32 results.

    Args:
        logits: `[..., actions]` unnormalised log-probs.
        probs: `[..., actions]` unnormalised probabilities, in place of `logits`.
        mask: Broadcasts to them; non-zero means legal. By default every action is. None is
            refused, since an actor passes it for an entry that is missing.
        indices: `[..., k]` distinct legal actions, in place of `mask`. `logits` and `probs` then
            cover those `k`, while samples, modes and `log_prob` speak of all the actions.
        neg_inf: TorchRL's name for `floor`; -inf means the default.
        padding_value: The entry of `indices` that stands for no action.
        use_cross_entropy: Picks one of two equal computations in TorchRL. Here there is one.
        padding_side: `"left"` or `"right"`, kept for TorchRL's language-model wrappers to read.
        floor: The log-prob reported for an illegal action, by default
            `log(min(1e-8, 1e-6 / actions))`.
        temperature: Divides the logits. At 0 samples are greedy and the log-probs are unscaled.
        validate_args: Wait for the device and raise on NaN or +inf at a legal action, on repeated
            `indices`, and on the `log_prob` of an illegal action.

    Attributes:
        empty: Which rows have no legal action.
    """

    # The lazy values, which `expand` and pickling drop.
    _DERIVED = ("logits", "probs")
    _event_shape = torch.Size()
    # With `indices`, the action at each place of `probs`.
    _actions: Tensor | None = None
    _sparse_mask = False

    def __init__(
        self,
        logits: Tensor | None = None,
        probs: Tensor | None = None,
        *,
        mask: Tensor | None = OMITTED,
        indices: Tensor | None = OMITTED,
        neg_inf: float = -math.inf,
        padding_value: int | None = None,
        use_cross_entropy: bool = True,
        padding_side: str = "left",
        floor: float | None = None,
        temperature: float = 1.0,
        validate_args: bool | None = False,
    ) -> None:
        name, values, shape = logits_or_probs(logits, probs)
        check_choice("padding_side", padding_side, ("left", "right"))
        self.num_samples = self._num_events = shape[-1]
        self._input_dtype = values.dtype
        self.floor = choose_floor(floor, neg_inf, self.num_samples, self._input_dtype)
        self.temperature = temperature
        self.neg_inf = neg_inf
        self.use_cross_entropy = use_cross_entropy
        self._padding_value = padding_value
        self._padding_side = padding_side
        self._validate_args = bool(validate_args)

        mask, indices = given(mask, indices)
        if indices is not None:
            if mask is not None:
                raise ValueError("Pass `mask` or `indices`, found both.")
            actions, legal = read_indices(indices, padding_value, shape)
            values, self._num_events = values.gather(-1, actions), actions.shape[-1]
        else:
            actions, legal = None, read_mask(mask, shape, name)
        values = widen(values)
        if probs is not None:
            legal = values != 0 if legal is None else legal & (values != 0)
            values = torch.where(legal, values, 1).log()  # log(0) has an infinite slope

        scores, self.empty = legal_scores(values, legal)
        self._scores = cool(scores, temperature)
        self._log_probs = self._scores.log_softmax(-1)
        self._batch_shape = self.empty.shape
        self._mask = legal
        if actions is not None:
            self._actions = torch.where(self.empty[..., None], 0, actions)
            self._mask, self._sparse_mask = indices.clone(), True  # type: ignore[union-attr]
        if validate_args:
            self._validate_parameters(name)

    @lazy_property
    def logits(self) -> Tensor:
        """Normalised log-probs, raised to the floor. A legal one below it keeps its gradient."""
        return floored(self._log_probs, self.floor)

    @lazy_property
    def probs(self) -> Tensor:
        """Probabilities, exactly 0 for an illegal action."""
        return self._scores.softmax(-1)

    @property
    def mask(self) -> Tensor:
        """The dense mask, as booleans."""
        if self._sparse_mask:
            raise ValueError("`mask` is not available on a distribution built from `indices`.")
        return torch.ones_like(self._scores, dtype=torch.bool) if self._mask is None else self._mask

    @property
    def param_shape(self) -> torch.Size:
        return self._scores.shape

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.num_samples - 1)

    @property
    def mode(self) -> Tensor:
        """The most likely action, the first of them in a tie."""
        return self._encode(best(self._scores, self._actions))

    def sample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """Draw legal actions, in the shape `[*sample_shape, *batch_shape]`."""
        shape = () if sample_shape is None else tuple(sample_shape)
        if self.temperature == 0:
            mode = self.mode
            return mode.expand(shape + mode.shape).clone()
        return self._encode(draw(self._scores, shape, self._actions))

    def log_prob(self, value: Tensor) -> Tensor:
        """Exact for a legal action, even below the floor; the floor for any other index."""
        check_tensor("value", value)
        actions = self._decode(value)
        log_probs = self._log_probs
        if actions.shape != self._batch_shape:
            shape = self._broadcast_with(actions)
            actions, log_probs = actions.expand(shape), log_probs.expand(*shape, -1)
        log_prob, illegal = self._look_up(actions.unsqueeze(-1), log_probs)
        if self._validate_args and illegal.any():
            raise ValueError(
                f"{int(illegal.sum())} of {illegal.numel()} actions are forbidden by their own "
                "mask. Check that the mask is not inverted (non-zero means legal), and that it "
                "belongs to the step at which the action was taken."
            )
        log_prob = log_prob.squeeze(-1)
        if actions is not value and value.is_floating_point():
            # The cast to an index would hide a NaN.
            is_finite = value.isfinite().all(-1) if self.support.event_dim else value.isfinite()
            log_prob = log_prob + torch.where(is_finite, 0, math.nan).to(log_prob.dtype)
        return log_prob

    def entropy(self) -> Tensor:
        """The entropy over the legal actions."""
        # The clamp changes only log-probs whose probability is 0, so the product is exact.
        return -(self.probs * at_least(self._log_probs, VANISHING)).sum(-1)

    def expectation(self, values: Tensor) -> Tensor:
        """`Σ π(a)·values[a]` from `[..., actions]` values, of which no illegal one is read."""
        check_tensor("values", values)
        if values.shape != (*self._batch_shape, self.num_samples):
            raise ValueError(
                f"`values` must have shape {(*self._batch_shape, self.num_samples)}, one for each "
                f"action; found {tuple(values.shape)}."
            )
        if self._actions is not None:
            values = values.gather(-1, self._actions)
        return (self.probs * self._only_legal(widen(values))).sum(-1)

    @property
    def num_legal(self) -> Tensor:
        """How many actions are legal in each row, as floats; 1 in an `empty` row."""
        return self._only_legal(torch.ones_like(self._scores)).sum(-1)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        actions = torch.arange(self.num_samples, device=self._scores.device)
        actions = actions.view(-1, *[1] * len(self._batch_shape))
        return self._encode(actions.expand(-1, *self._batch_shape) if expand else actions)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> MaskedCategorical:
        """The same distribution, repeated over a larger batch."""
        new = copy.copy(self)
        new._batch_shape = torch.Size(batch_shape)
        new.empty = self.empty.expand(new._batch_shape)
        for name in ("_scores", "_log_probs", "_actions", "_mask"):
            if (tensor := getattr(self, name)) is not None:
                setattr(new, name, tensor.expand(*batch_shape, self._num_events))
        return new

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._DERIVED}

    def __repr__(self) -> str:
        shape = tuple(self._batch_shape)
        return f"{type(self).__name__}(batch_shape={shape}, actions={self.num_samples})"

    def _encode(self, actions: Tensor) -> Tensor:
        return actions

    def _decode(self, value: Tensor) -> Tensor:
        return value if value.dtype == torch.int64 else value.long()

    def _only_legal(self, values: Tensor) -> Tensor:
        """Zero the illegal entries of values that are laid out like `probs`."""
        return zero_at_or_below(values, self._scores.detach().to(values.dtype), -math.inf)

    def _look_up(self, actions: Tensor, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """Read `[..., m]` actions from `_log_probs`, expanded to them; say which are illegal."""
        if self._actions is None:
            found = slots = actions.clamp(0, self.num_samples - 1)
        else:
            slots, found = self._search(actions, self._actions)
        log_prob = log_probs.gather(-1, slots)
        illegal = log_prob.isneginf().logical_or_(found.ne(actions))
        return log_prob.masked_fill_(illegal, self.floor), illegal

    def _search(self, actions: Tensor, listed: Tensor) -> tuple[Tensor, Tensor]:
        """Where each action would sit among the listed ones, and which one does sit there."""
        listed = torch.where(self._scores.isneginf(), -1, listed).expand(*actions.shape[:-1], -1)
        if actions.shape[-1] == 1:
            slots = (listed == actions).to(torch.uint8).argmax(-1, True)
        else:
            ranked, order = listed.contiguous().sort(-1)
            ranks = torch.searchsorted(ranked, actions.contiguous())
            slots = order.gather(-1, ranks.clamp_max(self._num_events - 1))
        return slots, listed.gather(-1, slots)

    def _broadcast_with(self, actions: Tensor) -> torch.Size:
        if sizes_clash(actions.shape[::-1], self._batch_shape[::-1]):
            raise ValueError(
                f"Actions of shape {tuple(actions.shape)} do not fit the distribution's batch "
                f"shape, {tuple(self._batch_shape)}. Indices need MaskedCategorical, and one-hot "
                "actions need MaskedOneHotCategorical."
            )
        return torch.broadcast_shapes(actions.shape, self._batch_shape)

    def _validate_parameters(self, name: str) -> None:
        broken = ~(self._scores.amax(-1) < math.inf)
        if broken.any():
            raise ValueError(
                f"`{name}` is NaN, +inf or out of range at a legal action in {int(broken.sum())} "
                f"of {broken.numel()} rows. Check the network's output, and that the mask is not "
                "inverted (non-zero means legal)."
            )
        if self._actions is not None:
            listed = torch.where(self._scores.isneginf(), -1, self._actions).sort(-1).values
            is_blank = ~listed.any(-1, True)  # what a loss leaves of a masked row
            if ((listed.diff() == 0) & (listed[..., 1:] >= 0) & ~is_blank).any():
                raise ValueError("`indices` lists an action twice. Pad with `padding_value`.")
