"""The PPO family (Schulman et al. 2017): one update, and three surrogate objectives."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, composite_lp_aggregate, dispatch
from torch import Tensor
from torch.distributions import Distribution
from torchrl import objectives

from .. import _compat
from ..functional._critics import explained_variance
from ..functional._mask import Mask, widen
from ..functional._surrogates import (
    adapted_kl_coefficient,
    clipped_surrogate,
    ratio_spread,
    ratio_surrogate,
    trust_region,
)
from ..masking._entries import leaves, listed, path, require
from ..masking._inputs import inputs, samplers
from ..masking._reading import SHIFTED, Reading
from ..masking._rules import Rules, refuse_to_skip
from ..masking._signatures import drop_in
from ..masking._validity import Validity, pad_right
from ..networks._calling import may_vary
from ..networks._chain import Chain
from ..networks._policy import Policy, suffixed
from ._actor_critic import ActorCritic, check_advantage


class _Update(NamedTuple):
    """What a surrogate is made of. Its tensors are `[..., 1]`, and 0 where masked."""

    policy: Policy
    proximal: Policy | None  # the delayed actor's, if there is one
    advantage: Tensor  # its last dimension may hold several objectives
    log_ratio: Tensor  # current policy over proximal policy
    log_weight: Tensor | None  # proximal policy over behaviour policy
    valid: Validity
    stored: TensorDictBase  # as the caller gave it
    current: TensorDictBase  # with the actor's outputs
    rerun: Policy | None = None  # from a second pass through the actor


class _Surrogate(NamedTuple):
    gain: Tensor
    metrics: dict[str, Tensor]
    to_average: dict[str, Tensor]  # further metrics, still at each position


@drop_in
class PPOLoss(ActorCritic, objectives.PPOLoss):
    """TorchRL's `PPOLoss`, in which no masked position reaches a loss, a metric or a gradient.

    A row with no legal action is left out of the policy and entropy terms and of the advantage
    statistics; the critic still learns from it.

    It takes TorchRL's arguments, and four more.

    Args:
        loss_mask_key: The validity mask. `"auto"` takes the padding masks that TorchRL writes, and
            the `"mask"` of the group that holds the action, the value or the reward. A key or a
            list of keys names other masks, beside `("collector", "mask")`, and None uses none. A
            mask lines up with the data from the left, and may have an entry for each agent.
        fill: What the networks get in place of a masked row: a `"copy"` of a row that counts,
            `"zeros"`, or with `"skip"` nothing, as they get a flat batch of the rows that count.
            By default it skips under BatchNorm, gives dead agents zeros, and otherwise copies.
        agent_keys: Under a mask for each agent, the entries or nested tensordicts that have a
            part for each. By default it is the one that holds the mask, if its batch size includes
            the agents. All other inputs are shared.
        group: A process group. Losses, statistics and metrics then cover all ranks' data.
    """

    # The last is the explained variance that `loss_critic` returns.
    _mask_rules = Rules(rowless_outputs=("ESS", "explained_variance", 2))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _compat.add_missing_options(self, delay_actor=False, max_importance_ratio=None)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The losses and metrics of TorchRL's class, over the positions that count."""
        update = self._prepare(tensordict)
        acting = update.policy.acting

        gain, out, to_average = self._surrogate(update)
        losses = {"loss_objective": (-gain, acting)}
        to_average["kl_approx"] = -update.log_ratio.detach()
        if self.entropy_bonus:
            entropy, each = update.policy.entropy(update.stored, self.samples_mc_entropy)
            to_average["entropy"] = entropy = entropy.unsqueeze(-1)
            if each is not None:
                out["composite_entropy"] = each.detach().unsqueeze(-1)
            losses["loss_entropy"] = -self._bonus(entropy, each), acting
        if self._has_critic:
            loss, clip_fraction, explained = self.loss_critic(update.current)
            losses["loss_critic"] = loss, update.valid
            if clip_fraction is not None:
                out["value_clip_fraction"] = clip_fraction
            if explained is not None:
                out["explained_variance"] = explained
        return TensorDict(out | self._reduced_together(losses, to_average, acting), [])

    def loss_critic(
        self, tensordict: TensorDictBase
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The critic's loss at each position, its clip fraction, and the explained variance."""
        batch = self._reading(tensordict)
        now, valid = inputs(batch, self.critic_network), batch.valid
        now = now.detach() if self.separate_losses else now
        loss, clip_fraction, value, target = self._fit_critic(now, valid)
        explained = None
        if self.log_explained_variance:
            explained = explained_variance(value, target, valid)
        loss = self.critic_coeff * loss if self._has_critic else loss
        return valid.clear(loss), clip_fraction, explained

    def _surrogate(self, update: _Update) -> _Surrogate:
        """The objective at each position, which each member of the family has its own way."""
        gain = ratio_surrogate(update.log_ratio, update.advantage, update.log_weight)
        return _Surrogate(gain, {}, {})

    def _prepare(self, stored: TensorDictBase) -> _Update:
        """Run the actor, and compare it with the policy that collected the steps."""
        batch = self._with_advantage(stored)
        data, valid, current = batch.data, batch.valid, inputs(batch, self.actor_network)
        advantage = data.get(self.tensor_keys.advantage)
        untouched = current.copy() if self.delay_actor else current
        dist = self._distribution(current, self.actor_network_params, valid)
        policy = self._policy(dist, data, valid)
        delayed = self._delayed_distribution(untouched, valid)
        proximal = None if delayed is None else self._policy(delayed, data, valid)

        log_prob = widen(policy.log_prob(data))
        behaviour = widen(policy.stored_log_prob(data, listed(self.tensor_keys.sample_log_prob)))
        if behaviour.shape != log_prob.shape:
            raise ValueError(
                f"The stored `sample_log_prob` has shape {tuple(behaviour.shape)}, but the actor "
                f"gives {tuple(log_prob.shape)}. Store it as the actor wrote it."
            )
        check_advantage(advantage, log_prob, data.batch_dims)
        anchor = behaviour if proximal is None else proximal.log_prob(data)
        log_ratio = (log_prob - anchor).unsqueeze(-1)
        log_weight = None if proximal is None else (anchor - behaviour).unsqueeze(-1)
        if self.max_importance_ratio is not None:
            room = self.max_importance_ratio.log() - log_ratio.detach()
            log_weight = room.clamp_max(0 if log_weight is None else log_weight)
        advantage = pad_right(self._normalized(advantage, policy.acting, batch), log_ratio.ndim)
        return _Update(policy, proximal, advantage, log_ratio, log_weight, valid, stored, current)

    def _delayed_distribution(self, now: TensorDictBase, valid: Validity) -> Distribution | None:
        """The proximal policy's, under `delay_actor`."""
        if not self.delay_actor:
            return None
        with torch.no_grad():
            return self._distribution(now.copy(), self.target_actor_network_params, valid)

    def _policy(self, dist: Distribution, data: TensorDictBase, valid: Validity) -> Policy:
        """The heads of `dist`, with a probability for each of the stored log-probs."""
        keys = listed(self.tensor_keys.sample_log_prob)
        stored = [require(data, key, "sample_log_prob") for key in keys]
        is_joint = not isinstance(dist, CompositeDistribution) or composite_lp_aggregate()
        # Heads are summed down to the advantage's shape, as in TorchRL.
        ndim = stored[0].ndim if is_joint else data.get(self.tensor_keys.advantage).ndim - 1
        return Policy(dist, self.tensor_keys.action, valid, ndim)

    def _check_can_skip(self, data: TensorDictBase) -> None:
        """`_normalized` checks the negative dimensions, once there is an advantage."""
        super()._check_can_skip(data)
        excluded = self.normalize_advantage_exclude_dims if self.normalize_advantage else ()
        if any(dim == 0 or (dim > 0 and data.batch_dims > 1) for dim in excluded):
            raise refuse_to_skip("normalize_advantage_exclude_dims", excluded)

    def _normalized(self, advantage: Tensor, acting: Validity, batch: Reading) -> Tensor:
        """The advantage as the objective takes it, 0 where nothing acts."""
        if self.advantage_norm is not None:
            return acting.clear(advantage) / self.advantage_norm.scale()
        if not self.normalize_advantage:
            return acting.clear(advantage)
        excluded = self.normalize_advantage_exclude_dims
        if any(dim <= -advantage.ndim for dim in excluded) and batch.seams is not None:
            raise refuse_to_skip("normalize_advantage_exclude_dims", excluded)
        dims = _other_dims(excluded, advantage)
        if dims == []:
            message = "`normalize_advantage_exclude_dims` leaves nothing to normalise over."
            warnings.warn(message, stacklevel=2)
            return acting.clear(advantage)
        if _compat.PPO_IS_BIASED_WHEN_SHIFTED and batch.data.get(SHIFTED, None) is not None:
            return acting.normalize(advantage, dims, eps=1e-4, correction=0)
        return acting.normalize(advantage, dims, eps=1e-6)

    def _bonus(self, entropy: Tensor, each: TensorDictBase | None) -> Tensor:
        """The entropy times its coefficient, which each head may have of its own."""
        if self._entropy_coeff_map is None:
            return self.entropy_coeff * entropy
        given = {path(key): coeff for key, coeff in self._entropy_coeff_map.items()}
        if each is None:
            raise ValueError(
                "`entropy_coeff` is a map, but the policy has one entropy. Pass a number."
            )
        terms = []
        for key, head_entropy in each.items(True, True):
            *above, name = path(key)
            head = (*above, name.removesuffix("_entropy").removesuffix("_log_prob"))
            coeff = given.get(suffixed(head, "_entropy"), given.get(suffixed(head, "_log_prob")))
            if coeff is None:
                raise KeyError(f"`entropy_coeff` has no entry for {key!r}, only {list(given)}.")
            terms.append(coeff * head_entropy)
        if any(term.shape != terms[0].shape for term in terms):
            # As in TorchRL, a mean runs over a head's own dimensions too.
            fold = torch.mean if self.reduction == "mean" else torch.sum
            terms = [fold(term.unsqueeze(-1).flatten(each.ndim), -1) for term in terms]
        return sum(terms[1:], terms[0]).unsqueeze(-1)


@drop_in
class ClipPPOLoss(PPOLoss, objectives.ClipPPOLoss):
    """TorchRL's `ClipPPOLoss`, masked as `PPOLoss` is.

    Where the clip is active the gradient is 0, even if the ratio has overflowed.
    """

    forward = PPOLoss.forward.__wrapped__  # TorchRL would wrap an inherited one a second time

    def _surrogate(self, update: _Update) -> _Surrogate:
        acting, log_weight = update.policy.acting, update.log_weight
        region = trust_region(*_compat.clip_range(self))
        gain, _, is_outside = clipped_surrogate(
            update.log_ratio, update.advantage, region, log_weight
        )

        log_ratio = update.log_ratio.detach()
        log_ratio = log_ratio if log_weight is None else log_ratio + log_weight
        ess, top = ratio_spread(log_ratio.squeeze(-1), acting)
        if _compat.REDUCES_ESS:
            reduced = {"mean": Mask(ess != 0).mean(ess), "sum": ess.sum(), "none": ess.squeeze()}
            ess = reduced[self.reduction]
        metrics, to_average = {"ESS": ess}, {"clip_fraction": is_outside.to(gain.dtype)}
        if _compat.REPORTS_RATIOS:
            metrics["max_ratio"] = Mask().max(top).exp()
            to_average["mean_ratio"] = log_ratio.exp()
        return _Surrogate(gain, metrics, to_average)


@drop_in
class KLPENPPOLoss(PPOLoss, objectives.KLPENPPOLoss):
    """TorchRL's `KLPENPPOLoss`, masked as `PPOLoss` is.

    The KL is exact for each head that has a closed form, and `beta` adapts to its mean over the
    positions that count.
    """

    def _set_in_keys(self) -> None:
        """TorchRL's own refuses an actor with more than one head."""
        objectives.PPOLoss._set_in_keys(self)
        heads = samplers(self.actor_network)
        self.in_keys = list({*self.in_keys, *(key for head in heads for key in head.in_keys)})

    def _prepare(self, stored: TensorDictBase) -> _Update:
        """TorchRL runs the actors again for the KL, which matters under dropout or BatchNorm."""
        if not may_vary(self, self.actor_network):
            return super()._prepare(stored)
        batch = self._reading(stored)
        now, valid = inputs(batch, self.actor_network), batch.valid
        old = self._delayed_distribution(now, valid)
        update = super()._prepare(stored)
        new = self._distribution(now, self.actor_network_params, valid)
        policy = partial(self._policy, data=update.current, valid=update.valid)
        return update._replace(rerun=policy(new), proximal=None if old is None else policy(old))

    def _surrogate(self, update: _Update) -> _Surrogate:
        old = update.proximal or self._stored_policy(update)
        new = update.rerun or update.policy
        kl = new.kl_from(old, update.stored, self.samples_mc_kl).unsqueeze(-1)
        fixed, beta = kl.detach(), self.beta.clone()
        adapted = adapted_kl_coefficient(
            beta, fixed, update.policy.acting, self.dtarg, self.increment, self.decrement
        )
        self.beta.copy_(adapted)
        # As in TorchRL, the loss is reported at the old beta and its gradient taken at the new.
        penalty = beta * fixed + adapted * (kl - fixed)
        gain = ratio_surrogate(update.log_ratio, update.advantage, update.log_weight)
        return _Surrogate(gain - penalty, {"kl": fixed}, {})

    def _stored_policy(self, update: _Update) -> Policy:
        """The collector's distribution. Padding gets the new parameters: a scale can't be 0."""
        actor = Chain.of(self.actor_network, self.tensor_keys.action) or self.actor_network
        keys = actor.dist_params_keys
        for key in keys:
            remedy = "Keep what the actor wrote at collection."
            require(update.stored, key, "distribution parameter", remedy)
        old = update.stored.select(*keys).contiguous().clone()
        for leaf in leaves(old):
            leaf.replace(update.valid.clear(leaf.tensor, update.current.get(leaf.key).detach()))
        dist = actor.build_dist_from_params(old)
        return self._policy(dist, update.current, update.valid)


@drop_in
class MAPPOLoss(ClipPPOLoss, _compat.MAPPOLoss):
    """TorchRL's `MAPPOLoss` (Yu et al. 2022), masked as `PPOLoss` is. Needs TorchRL 0.13."""


@drop_in
class IPPOLoss(MAPPOLoss, _compat.IPPOLoss):
    """TorchRL's `IPPOLoss` (de Witt et al. 2020), masked as `PPOLoss` is. Needs TorchRL 0.13."""


def _other_dims(excluded: tuple[int, ...], advantage: Tensor) -> list[int] | None:
    ndim = advantage.ndim
    if not excluded:
        return None
    if not all(-ndim <= dim < ndim for dim in excluded):
        raise ValueError(
            f"`normalize_advantage_exclude_dims` must name dimensions of the advantage, of "
            f"shape {tuple(advantage.shape)}; found {excluded}."
        )
    return [dim for dim in range(ndim) if dim not in excluded and dim - ndim not in excluded]
