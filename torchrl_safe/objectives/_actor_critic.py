"""What PPO and A2C share: the advantage, the actor's distribution and the critic's loss."""

from __future__ import annotations

from typing import Any, Protocol

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.distributions import Distribution

from .. import _compat
from ..estimators._estimator import Estimator
from ..functional._checks import check_choice, sizes_clash
from ..functional._critics import DISTANCES, clipped_distance, distance
from ..functional._distributed import rows_of_all_ranks
from ..functional._mask import divide_or_zero, sums_and_counts, widen
from ..masking._entries import require
from ..masking._reading import Reading
from ..masking._validity import Validity
from ..networks._calling import Params, action_mask_keys, distribution, holding
from ._objective import Objective, for_a_stranger


class _ValueNorm(Protocol):
    """TorchRL's running statistics of the value targets."""

    shape: tuple[int, ...]

    def update(self, target: Tensor) -> None: ...


class ActorCritic(Objective):
    """A loss with an actor, an optional critic, and an estimator of the advantage."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_choice("loss_critic_type", self.loss_critic_type, DISTANCES)
        _compat.add_missing_options(
            self,
            advantage_norm=None,
            value_norm=None,
            actor_network_params=None,
            critic_network_params=None,
        )
        self._action_mask_keys = action_mask_keys(self.actor_network)
        _ = self.vmap_randomness  # its first reading searches the modules, which may not compile

    def _with_advantage(self, data: TensorDictBase) -> Reading:
        """The reading of `data` if it has an advantage, or else of a copy with the estimator's."""
        keys = self.tensor_keys
        if data.get(keys.advantage, None) is not None:
            return self._reading(data)
        if self.critic_network is None:
            require(data, keys.advantage, "advantage", "Add it, or pass a critic.")
        estimator, params = self.value_estimator, self.critic_network_params
        is_ours = isinstance(estimator, Estimator)
        given = data.copy() if is_ours else for_a_stranger(estimator, self._reading(data))
        estimator(given, params=None if params is None else params.detach())
        batch = self._reading(given)
        if self.advantage_norm is not None and self.training:
            _update_norm(self.advantage_norm, given.get(keys.value_target), batch.valid)
        return batch

    def _distribution(self, now: TensorDictBase, params: Params, valid: Validity) -> Distribution:
        """The actor's, in the states `now`, given the stored earlier actions."""
        scored = self.tensor_keys.action, valid
        return distribution(self.actor_network, params, now, self._action_mask_keys, scored)

    def _fit_critic(
        self, inputs: TensorDictBase, valid: Validity
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """The critic's distance at each position, its clip fraction, its values and its targets."""
        keys = self.tensor_keys
        target = valid.clear(require(inputs, keys.value_target, "value_target"))
        old = None if self.clip_value is None else valid.clear(require(inputs, keys.value, "value"))
        with holding(self.critic_network, self.critic_network_params):
            value = widen(require(self.critic_network(inputs), keys.value, "value"))
        if self.value_norm is not None:
            _update_norm(self.value_norm, target, valid)
            normalize = self.value_norm.normalize
            target, value = normalize(target.detach()), normalize(value)
            old = None if old is None else normalize(old)

        kind, target = self.loss_critic_type, widen(target)
        if old is None:
            return distance(value, target, kind), None, value, target
        loss, is_clipped = clipped_distance(value, old, target, self.clip_value, kind)
        return loss, valid.mean(is_clipped.to(loss.dtype)), value, target

    def _reduced(self, loss: Tensor, mask: Validity) -> Tensor:
        """Reduce a `[..., 1]` loss as `reduction` says."""
        loss = mask.reduce(loss, self.reduction)
        return loss.squeeze(-1) if loss.ndim else loss

    def _reduced_together(
        self,
        losses: dict[str, tuple[Tensor, Validity]],
        metrics: dict[str, Tensor],
        acting: Validity,
    ) -> dict[str, Tensor]:
        """Reduce each `(loss, mask)` and average each metric, in one all-reduce."""
        if self.group is None or self.reduction == "none":
            return {name: self._reduced(*x) for name, x in losses.items()} | acting.means(metrics)
        alike = zip(metrics, torch.broadcast_tensors(*metrics.values()), strict=True)
        terms = losses | {name: (x.detach(), acting) for name, x in alike}
        summed = losses if self.reduction == "sum" else ()
        return {
            name: total if name in summed else divide_or_zero(total, count)
            for name, (total, count) in sums_and_counts(terms, self.group).items()
        }


def _update_norm(norm: _ValueNorm, target: Tensor, valid: Validity) -> None:
    """A `ValueNorm` takes no mask, so this one place indexes, and waits for the device."""
    keep = valid.keep_for(target)
    if keep is None and valid.group is None:
        norm.update(target)
        return
    leading = target.shape[: target.ndim - len(norm.shape)]
    if keep is not None and keep.shape[len(leading) :].numel() > 1:
        raise ValueError(
            f"A ValueNorm of shape {norm.shape} cannot take a mask with an entry for each agent. "
            "Give it shape=1."
        )
    rows = target.reshape(-1, *norm.shape)
    if keep is not None:
        rows = rows[keep.reshape(keep.shape[: len(leading)]).expand(leading).flatten()]
    rows = rows_of_all_ranks(rows, valid.group)
    if len(rows):
        norm.update(rows)


def check_advantage(advantage: Tensor, log_prob: Tensor, batch_dims: int) -> None:
    """Refuse an advantage that is neither `[*log_prob.shape, objectives]` nor shared by agents."""
    *leading, last = advantage.shape or (1,)
    is_shared = len(leading) < log_prob.ndim
    if (
        not batch_dims <= len(leading) <= log_prob.ndim
        or (is_shared and last != 1)
        or sizes_clash(leading, log_prob.shape)
    ):
        raise ValueError(
            f"`advantage` has shape {tuple(advantage.shape)}, but log-probs of shape "
            f"{tuple(log_prob.shape)} need {(*log_prob.shape, 1)}, or one that agents share."
        )
