"""The PPO family (Schulman et al. 2017): three surrogate objectives on one core."""

from __future__ import annotations

import torch
from torch import Tensor
from torchrl import objectives

from ..functional._clipping import clip_pessimistically
from ..functional._mask import Mask, divide_or_zero
from . import _compat
from ._policy import Policy
from ._ppo_core import PPOCore, Surrogate, Update
from ._validity import leaves, require


class PPOLoss(PPOCore, objectives.PPOLoss):
    """TorchRL's `PPOLoss`, in which no masked position reaches a loss, a metric or a gradient.

    The networks see zeros in place of masked inputs. A row with no legal action is left out of the
    policy and entropy terms and of the advantage statistics; the critic still learns from it.

    It takes TorchRL's arguments, and two more.

    Args:
        loss_mask_key: The validity mask. `"auto"` takes `("collector", "mask")` and
            `"shifted_valid"` where they exist, a key names an entry that must exist, and None
            uses no mask. The mask lines up with the data from the left, and may have an entry for
            each agent.
        group: A process group. Losses, statistics and metrics then cover all ranks' data.
    """


class ClipPPOLoss(PPOLoss, objectives.ClipPPOLoss):
    """TorchRL's `ClipPPOLoss`, masked as `PPOLoss` is.

    Where the clip is active the gradient is 0, even if the ratio has overflowed.
    """

    forward = PPOCore.forward  # TorchRL would wrap an inherited one a second time

    def _surrogate(self, update: Update) -> Surrogate:
        below, above = _compat.clip_range(self)
        fixed = update.log_ratio.detach()
        clamped = fixed.clamp((-below).clamp_min(-1).log1p(), above.log1p())
        log_ratio = clip_pessimistically(
            update.per_objective(update.log_ratio), update.per_objective(clamped), update.advantage
        )

        to_average = {"clip_fraction": (clamped != fixed).to(fixed.dtype)}
        fixed = update.corrected(fixed)
        if _compat.REPORTS_RATIOS:
            to_average["mean_ratio"] = fixed.exp()
        metrics = self._ratio_metrics(fixed, update.policy.acting.over(fixed))
        return Surrogate(update.cost(log_ratio), metrics, to_average)

    def _ratio_metrics(self, log_ratio: Tensor, mask: Mask) -> dict[str, Tensor]:
        """Kish's effective sample size along the first dimension, as a share, and the top ratio."""
        top = mask.max(log_ratio, 0)
        weight = mask.clear((log_ratio - top).exp())
        total, squares = mask.total(weight, 0), mask.total(weight * weight, 0)
        ess = divide_or_zero(total * total, squares * mask.count(weight, 0))
        if not _compat.REPORTS_RATIOS:
            reduced = {"mean": Mask(ess != 0).mean(ess), "sum": ess.sum(), "none": ess.squeeze()}
            return {"ESS": reduced[self.reduction]}
        return {"ESS": ess, "max_ratio": (top.max() if top.ndim else top).exp()}


class KLPENPPOLoss(PPOLoss, objectives.KLPENPPOLoss):
    """TorchRL's `KLPENPPOLoss`, masked as `PPOLoss` is.

    The KL is exact for each head that has a closed form, and `beta` adapts to its mean over the
    positions that count.
    """

    def _surrogate(self, update: Update) -> Surrogate:
        old = update.proximal or self._stored_policy(update)
        kl = update.policy.kl_from(old, self.samples_mc_kl)
        fixed, beta = kl.detach(), self.beta.clone()
        self._adapt(fixed, update.policy.acting.over(kl))
        # As in TorchRL, the loss is reported at the old beta and its gradient taken at the new.
        penalty = beta * fixed + self.beta.clone() * (kl - fixed)
        loss = update.cost(update.log_ratio) + update.per_objective(penalty)
        return Surrogate(loss, {"kl": fixed.unsqueeze(-1)}, {})

    def _stored_policy(self, update: Update) -> Policy:
        """The collector's distribution. Padding gets the new parameters: a scale can't be 0."""
        old = update.stored.copy()
        keys = self.actor_network.dist_params_keys
        for key in keys:
            require(old, key, "distribution parameter", "Keep what the actor wrote at collection.")
        for key, leaf in leaves(old, keys):
            old.set(key, update.valid.clear(leaf, update.current.get(key).detach()))
        dist = self.actor_network.build_dist_from_params(old)
        return self._as_policy(dist, update.current, update.valid)

    def _adapt(self, kl: Tensor, mask: Mask) -> None:
        mean, beta = mask.mean(kl), self.beta
        is_low = (mean < self.dtarg / 1.5) & (mask.count(kl) > 0)
        lowered = torch.where(is_low, beta * self.decrement, beta)
        beta.copy_(torch.where(mean > self.dtarg * 1.5, beta * self.increment, lowered))


class MAPPOLoss(ClipPPOLoss, _compat.MAPPOLoss):
    """TorchRL's `MAPPOLoss` (Yu et al. 2022), masked as `PPOLoss` is. Needs TorchRL 0.15."""


class IPPOLoss(MAPPOLoss, _compat.IPPOLoss):
    """TorchRL's `IPPOLoss` (de Witt et al. 2020), masked as `PPOLoss` is. Needs TorchRL 0.15."""
