"""The computation that every PPO loss shares. Each adds its surrogate objective."""

from __future__ import annotations

import math
import warnings
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, composite_lp_aggregate, dispatch
from torch import Tensor
from torchrl.objectives.utils import distance_loss

from ..functional._checks import check_choice, sizes_clash
from ..functional._distributed import rows_of_all_ranks
from ..functional._mask import Mask, widen
from . import _compat
from ._loss import MaskedLoss
from ._parameters import holding
from ._policy import Policy
from ._validity import Validity, pad_right, require

_ADVANTAGE_EPS = 1e-6


class Update(NamedTuple):
    """What a surrogate objective is made of. The advantage and log-ratio are 0 where masked."""

    policy: Policy
    proximal: Policy | None  # the delayed actor's, if there is one
    valid: Validity
    advantage: Tensor  # broadcasts with the ratios, after a last dimension of objectives, if any
    log_ratio: Tensor  # current policy over proximal policy
    log_correction: Tensor | None  # proximal policy over behaviour policy
    stored: TensorDictBase  # as the caller gave it
    current: TensorDictBase  # with the actor's outputs

    def corrected(self, log_ratio: Tensor) -> Tensor:
        if self.log_correction is None:
            return log_ratio
        return log_ratio + pad_right(self.log_correction, log_ratio.ndim)

    def cost(self, log_ratio: Tensor) -> Tensor:
        """`-ratio * advantage`."""
        return self.per_objective(self.corrected(log_ratio)).exp() * -self.advantage

    def per_objective(self, x: Tensor) -> Tensor:
        return pad_right(x, self.advantage.ndim)


class Surrogate(NamedTuple):
    loss: Tensor  # at each position; 0 where the advantage and log-ratio are masked
    metrics: dict[str, Any]
    to_average: dict[str, Tensor]  # further metrics, still at each position


class PPOCore(MaskedLoss):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_choice("loss_critic_type", self.loss_critic_type, ("l1", "l2", "smooth_l1"))
        _compat.add_missing_options(
            self, advantage_norm=None, delay_actor=False, max_importance_ratio=None, value_norm=None
        )

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The losses and metrics of TorchRL's class, over the positions that count."""
        update = self._prepare(tensordict)
        acting = update.policy.acting

        loss, out, to_average = self._surrogate(update)
        if update.advantage.shape != update.log_ratio.shape:
            loss = acting.clear(loss)  # broadcasting has filled masked places
        out["loss_objective"] = acting.reduce(loss, self.reduction)
        to_average["kl_approx"] = -update.log_ratio.detach()
        if self.entropy_bonus:
            entropy, each = update.policy.entropy(self.samples_mc_entropy)
            to_average["entropy"] = entropy
            if each is not None:
                out["composite_entropy"] = each.detach().unsqueeze(-1)
            if each is None or self._entropy_coeff_map is None:
                loss = acting.clear(self._weighted_loss_entropy(entropy))
            else:
                loss = acting.clear(self._weighted_loss_entropy(each.unsqueeze(-1))).squeeze(-1)
            out["loss_entropy"] = acting.reduce(loss, self.reduction)
        out |= acting.over(update.log_ratio).means(to_average)
        if self._has_critic:
            loss, clip_fraction, explained = self.loss_critic(update.current)
            loss = update.valid.reduce(update.valid.clear(loss), self.reduction)
            out["loss_critic"] = loss.squeeze(-1) if loss.ndim else loss
            if clip_fraction is not None:
                out["value_clip_fraction"] = clip_fraction
            if explained is not None:
                out["explained_variance"] = explained
        return TensorDict(out, [])

    def loss_critic(self, tensordict: TensorDictBase) -> tuple[Tensor, Any, Any]:
        """The critic's loss at each position, its clip fraction, and the explained variance."""
        keys, valid = self.tensor_keys, self._validity(tensordict)
        data = valid.clear_inputs(tensordict, self.critic_network.in_keys, self.critic_network)
        if self.separate_losses:
            data = data.detach()
        target = valid.clear(require(data, keys.value_target, "value_target"))
        old = None if self.clip_value is None else valid.clear(require(data, keys.value, "value"))
        with holding(self.critic_network, self.critic_network_params):
            value = widen(require(self.critic_network(data), keys.value, "value"))
        if self.value_norm is not None:
            _update_with_valid(self.value_norm, target, valid)
            normalize = self.value_norm.normalize
            target, value = normalize(target.detach()), normalize(value)
            old = None if old is None else normalize(old)

        mask, target = valid.over(value), widen(target)
        loss = distance_loss(target, value, self.loss_critic_type)
        clip_fraction = explained = None
        if old is not None:
            limit = torch.where(self.clip_value > 0, self.clip_value, math.inf)  # 0 means off
            moved = value - old
            cautious = distance_loss(
                target, old + moved.clamp(-limit, limit), self.loss_critic_type
            )
            loss = torch.maximum(loss, cautious)
            clip_fraction = mask.mean((moved.abs() > limit).to(loss.dtype))
        if self.log_explained_variance:
            explained = _explained_variance(target.detach(), value.detach(), mask)
        return (
            mask.clear(self.critic_coeff * loss if self._has_critic else loss),
            clip_fraction,
            explained,
        )

    def _surrogate(self, update: Update) -> Surrogate:
        return Surrogate(update.cost(update.log_ratio), {}, {})

    def _prepare(self, stored: TensorDictBase) -> Update:
        keys, data = self.tensor_keys, stored
        is_fresh = data.get(keys.advantage, None) is None
        if is_fresh:
            data = self._with_advantage(data)
        valid, advantage = self._validity(data), data.get(keys.advantage)

        current = valid.clear_inputs(data, self.actor_network.in_keys, self.actor_network)
        proximal = None
        if self.delay_actor:
            with torch.no_grad():
                proximal = self._policy(current.copy(), self.target_actor_network_params, valid)
        policy = self._policy(current, self.actor_network_params, valid)

        log_prob = policy.log_prob(data)
        behaviour = policy.stored_log_prob(data, self._log_prob_keys())
        _check_shapes(log_prob, behaviour, advantage, data.batch_dims)
        anchor = behaviour if proximal is None else proximal.log_prob(data)
        log_ratio = widen(log_prob - anchor)
        log_correction = None if proximal is None else anchor - behaviour
        if self.max_importance_ratio is not None:
            room = self.max_importance_ratio.log() - log_ratio.detach()
            log_correction = room.clamp_max(0 if log_correction is None else log_correction)

        if self.advantage_norm is not None and is_fresh and self.training:
            _update_with_valid(self.advantage_norm, data.get(keys.value_target), valid)
        advantage = pad_right(self._normalized(advantage, policy.acting), log_ratio.ndim)
        return Update(
            policy, proximal, valid, advantage, log_ratio, log_correction, stored, current
        )

    def _with_advantage(self, data: TensorDictBase) -> TensorDictBase:
        if self.critic_network is None:
            require(data, self.tensor_keys.advantage, "advantage", "Add it, or pass a critic.")
        data = self._estimator_input(data, self._validity(data))
        params = self._cached_critic_network_params_detached
        self.value_estimator(data, params=params)
        return data

    def _policy(self, data: TensorDictBase, params: Any, valid: Validity) -> Policy:
        return self._as_policy(self._actor_dist(data, params), data, valid)

    def _as_policy(self, dist: Any, data: TensorDictBase, valid: Validity) -> Policy:
        stored = [require(data, key, "sample_log_prob") for key in self._log_prob_keys()]
        is_joint = not isinstance(dist, CompositeDistribution) or composite_lp_aggregate()
        # Heads are summed down to the advantage's shape, as in TorchRL.
        ndim = stored[0].ndim if is_joint else data.get(self.tensor_keys.advantage).ndim - 1
        action_key = self.tensor_keys.action
        return Policy(
            dist, action_key[0] if isinstance(action_key, list) else action_key, valid, ndim
        )

    def _log_prob_keys(self) -> list[Any]:
        keys = self.tensor_keys.sample_log_prob
        return keys if isinstance(keys, list) else [keys]

    def _normalized(self, advantage: Tensor, acting: Validity) -> Tensor:
        """Cleared, and without a last dimension of size 1."""
        if self.advantage_norm is not None:
            return (acting.clear(advantage) / self.advantage_norm.scale()).squeeze(-1)
        if self.normalize_advantage and self.normalize_advantage_exclude_dims:
            return self._normalized_apart(advantage, acting.over(advantage)).squeeze(-1)
        advantage = advantage.squeeze(-1)
        mask = acting.over(advantage)
        if self.normalize_advantage:
            return mask.normalize(advantage, None, _ADVANTAGE_EPS)
        return mask.clear(advantage)

    def _normalized_apart(self, advantage: Tensor, mask: Mask) -> Tensor:
        excluded, ndim = self.normalize_advantage_exclude_dims, advantage.ndim
        if not all(-ndim <= dim < ndim for dim in excluded):
            raise ValueError(
                f"`normalize_advantage_exclude_dims` must name dimensions of the advantage, of "
                f"shape {tuple(advantage.shape)}; found {excluded}."
            )
        dims = [dim for dim in range(ndim) if dim not in excluded and dim - ndim not in excluded]
        if not dims:
            warnings.warn(
                "`normalize_advantage_exclude_dims` leaves nothing to normalise over.", stacklevel=2
            )
            return mask.clear(advantage)
        return mask.normalize(advantage, dims, _ADVANTAGE_EPS)


def _check_shapes(log_prob: Tensor, stored: Tensor, advantage: Tensor, batch_dims: int) -> None:
    if stored.shape != log_prob.shape:
        raise ValueError(
            f"The stored `sample_log_prob` has shape {tuple(stored.shape)}, but the actor gives "
            f"{tuple(log_prob.shape)}. Store it as the actor wrote it."
        )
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


def _explained_variance(target: Tensor, value: Tensor, mask: Mask) -> Tensor:
    """Along the first dimension, as in TorchRL; 0 where nothing counts."""
    residual, total = mask.var(torch.stack([target - value, target]), 1, correction=0)
    total = total + torch.finfo(target.dtype).eps
    explained = (total - residual) / total
    if mask.keep is None and mask.group is None and len(target):
        return explained
    return torch.where(mask.count(target, 0) > 0, explained, 0)


def _update_with_valid(norm: Any, target: Tensor, valid: Validity) -> None:
    """A `ValueNorm` takes no mask, so this one place indexes, and waits for the device."""
    keep = valid.over(target).keep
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
