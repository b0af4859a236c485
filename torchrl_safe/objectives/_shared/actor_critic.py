"""What PPO and A2C share: the advantage, the actor's distribution and the critic's loss."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ... import _compat
from ...data._keys import require
from ...data._validity import Validity
from ...functional._checks import check_choice, sizes_clash
from ...functional._critics import DISTANCES, clipped_distance, distance
from ...functional._distributed import rows_of_all_ranks
from ...functional._mask import divide_or_zero, sums_and_counts, widen
from .masked_loss import MaskedLoss
from .parameters import holding
from .policy import action_mask_keys, distribution
from .targets import estimator_input


class ActorCritic(MaskedLoss):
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

    def _with_advantage(self, data: TensorDictBase) -> TensorDictBase:
        """`data` if it has an advantage, or else a copy with the estimator's."""
        keys = self.tensor_keys
        if data.get(keys.advantage, None) is not None:
            return data
        if self.critic_network is None:
            require(data, keys.advantage, "advantage", "Add it, or pass a critic.")
        data, params = estimator_input(self, data, self._validity(data)), self.critic_network_params
        params = None if params is None else params.detach()
        self.value_estimator(data, params=params)
        if self.advantage_norm is not None and self.training:
            _update_norm(self.advantage_norm, data.get(keys.value_target), self._validity(data))
        return data

    def _distribution(self, inputs: TensorDictBase, params: Any, valid: Validity) -> Any:
        scored = self.tensor_keys.action, valid
        return distribution(self.actor_network, params, inputs, self._action_mask_keys, scored)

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
        self, losses: dict[str, Any], metrics: dict[str, Tensor], acting: Validity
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


def _update_norm(norm: Any, target: Tensor, valid: Validity) -> None:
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
