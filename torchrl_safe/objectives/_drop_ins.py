"""TorchRL's losses that need no more than `masked`. Each keeps TorchRL's own code."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import dispatch
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl import objectives
from torchrl.objectives.value import TD0Estimator

from .. import _compat
from ..data._alignment import pad_right
from ..data._keys import path
from ..data._recurrence import STEPS, is_slow_when_flat, run_along_time, stored_next
from ..data._time import AUTO_MASKS
from ..data._validity import Validity
from ..functional._mask import Mask
from ._masked import Masked, would_count
from ._shared.foreign import networks_within
from ._shared.frames import MASK_AS_WEIGHTS
from ._shared.policy import Policy, action_mask_keys, distribution
from ._shared.pooling import refuse_group
from ._shared.rules import Rules, refuse_to_skip, warn_once
from ._shared.signatures import drop_in
from ._shared.targets import is_ours, priority_weight

# CQL calls its log-probs `tensordict`.
RULES = Rules(is_foreign=True, reads_mask=True, row_arguments=("log_prob", "tensordict"))
_SLOW_TO_SKIP = (
    "must skip its masked rows here, and TorchRL's recurrent code can be many times slower on that "
    "flat batch. Import GRUModule or LSTMModule from torchrl_safe, with the default backend."
)


class TorchRLLoss(Masked):
    """Under a static fill, or a mask for each agent, TorchRL reduces under the mask itself.

    Older versions cannot, but some losses there take priority weights, which serve as a mask.
    """

    _mask_rules = RULES
    _is_slow_to_skip = _has_batch_norm = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        parts = [part for network in networks_within(self) for part in network.modules()]
        self._is_slow_to_skip = any(map(is_slow_when_flat, parts))
        self._has_batch_norm = any(hasattr(part, "running_mean") for part in parts)

    def _default_fill(self) -> str:
        rules = self._mask_rules
        can_mask = rules.masks_since <= _compat.VERSION or rules.takes_weights
        is_exact = can_mask and not self._has_batch_norm and self._batch_statistic() is None
        return "copy" if self._is_slow_to_skip and is_exact else "skip"

    def _batch_statistic(self) -> str | None:
        """What the loss takes over the whole batch, whatever its mask."""
        return None

    def _hand_over_mask(self, inputs: TensorDictBase, valid: Validity, is_empty: bool) -> None:
        rules, cause = self._mask_rules, self._batch_statistic()
        if cause is not None and valid.group is not None:
            raise refuse_group(self, cause)
        if rules.drops_steps and STEPS in inputs and not is_ours(self.value_estimator):
            raise ValueError(
                f"{type(self).__name__} hides {STEPS!r} from a `value_estimator` of TorchRL's. "
                "Build it with make_value_estimator(gamma=...), or import it from torchrl_safe."
            )
        if valid.seams is not None and self._is_slow_to_skip and self._fill is None:
            warn_once(self, "speed", f"{type(self).__name__} {_SLOW_TO_SKIP}")
        inputs.exclude(*AUTO_MASKS, inplace=True)  # which some versions read in any case
        if valid.keep is None:
            return
        if cause is not None and not is_empty:
            raise ValueError(f"{would_count(self, inputs, valid)} The cause is {cause}.")
        if rules.masks_since <= _compat.VERSION:
            super()._hand_over_mask(inputs, valid, is_empty)
        elif rules.takes_weights:
            like = inputs.get(path("next", self.tensor_keys.reward)).squeeze(-1)
            stored = priority_weight(self, inputs)
            weight = valid.clear(torch.ones_like(like) if stored is None else stored)
            # TorchRL divides by their sum.
            inputs.set(MASK_AS_WEIGHTS, Mask(valid.keep.any()).clear(weight, 1))
        elif not is_empty:
            cure = f"Or upgrade to TorchRL 0.{rules.masks_since[1]}."
            raise NotImplementedError(f"{would_count(self, inputs, valid)} {cure}")

    def _loss_mask_keys(self) -> tuple[NestedKey, ...]:
        return AUTO_MASKS  # the second is what its own estimator may write

    def _maybe_get_priority_weight(self, tensordict: TensorDictBase) -> Tensor | None:
        return tensordict.get(MASK_AS_WEIGHTS, priority_weight(self, tensordict))


@drop_in
class SACLoss(TorchRLLoss, objectives.SACLoss):
    """TorchRL's `SACLoss` for continuous actions, `masked`.

    Like each of these drop-ins, it takes TorchRL's arguments, and `loss_mask_key`, `fill`,
    `agent_keys` and `group` as `masked` does. With a `value_network` its default fill is `"copy"`.
    """

    _mask_rules = replace(RULES, takes_weights=True)

    def alpha_loss(self, log_prob: Tensor, tensordict: TensorDictBase | None = None) -> Tensor:
        """The temperature's loss in each state. If anything is masked, pass the batch too."""
        return super(TorchRLLoss, self).alpha_loss(log_prob)

    def _default_fill(self) -> str:
        return super()._default_fill() if getattr(self, "value_network", None) is None else "copy"

    def _check_can_skip(self, data: TensorDictBase) -> None:
        super()._check_can_skip(data)
        if getattr(self, "value_network", None) is not None:  # each critic gets an equal share
            raise refuse_to_skip("value_network", type(self.value_network).__name__)

    def _hand_over_mask(self, inputs: TensorDictBase, valid: Validity, is_empty: bool) -> None:
        """`skip_done_states` would take a gap for an episode's end, and choose no action there."""
        super()._hand_over_mask(inputs, valid, is_empty)
        if self.skip_done_states and valid.marked:
            estimator, key = self.value_estimator, path("next", self.tensor_keys.done)
            if not (is_ours(estimator) or isinstance(estimator, TD0Estimator)):
                raise ValueError(
                    f"With `skip_done_states`, TorchRL's {type(estimator).__name__} cannot stop at "
                    "the padding. Import the estimator from torchrl_safe."
                )
            inputs.set(key, valid.unmarked(inputs.get(key)))


@drop_in
class TQCLoss(TorchRLLoss, _compat.TQCLoss):
    """TorchRL's `TQCLoss`, `masked`. Needs TorchRL 0.14."""

    alpha_loss = SACLoss.alpha_loss


@drop_in
class CrossQLoss(TorchRLLoss, objectives.CrossQLoss):
    """TorchRL's `CrossQLoss`, `masked`. It can only skip."""

    def _batch_statistic(self) -> str:
        return "the batch normalisation in its critics"


@drop_in
class REDQLoss(TorchRLLoss, objectives.REDQLoss):
    """TorchRL's `REDQLoss`, `masked`."""

    _mask_rules = replace(
        RULES,
        ensemble_outputs=("loss_actor", "loss_qvalue", "loss_alpha", "state_action_value_actor"),
        drops_steps=True,
    )

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """TorchRL's losses and metrics."""
        out = super().forward(tensordict)
        if tensordict.shape == (1,) and self._validity(tensordict).seams is not None:
            # TorchRL has squeezed the one row that counts out of these.
            for name in ["action_log_prob_actor"] + ["loss_alpha"] * (self.reduction == "none"):
                out.set(name, out.get(name).unsqueeze(-1))
        return out


@drop_in
class TD3Loss(TorchRLLoss, objectives.TD3Loss):
    """TorchRL's `TD3Loss`, `masked`."""

    _mask_rules = replace(
        RULES,
        ensemble_outputs=("pred_value", "td_error", "state_action_value_actor"),
        takes_weights=True,
    )


@drop_in
class TD3BCLoss(TorchRLLoss, objectives.TD3BCLoss):
    """TorchRL's `TD3BCLoss`, `masked`. It can only skip."""

    _mask_rules = replace(RULES, ensemble_outputs=("pred_value", "td_error"))

    def _batch_statistic(self) -> str:
        return "the weight of its Q-values, a mean over the batch"


@drop_in
class DDPGLoss(TorchRLLoss, objectives.DDPGLoss):
    """TorchRL's `DDPGLoss`, `masked`."""

    _mask_rules = replace(RULES, takes_weights=True)


@drop_in
class CQLLoss(TorchRLLoss, objectives.CQLLoss):
    """TorchRL's `CQLLoss` for continuous actions, `masked`."""

    # 0.14 averages the conservative term before it masks.
    _mask_rules = replace(RULES, ensemble_outputs=("td_error",), masks_since=(0, 15))

    def _hand_over_mask(self, inputs: TensorDictBase, valid: Validity, is_empty: bool) -> None:
        if valid.group is not None and self.with_lagrange and self.reduction == "sum":
            raise refuse_group(self, "`with_lagrange`, whose threshold is no sum over the rows")
        super()._hand_over_mask(inputs, valid, is_empty)

    def cql_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The conservative term alone."""
        if run_along_time(networks_within(self)):
            raise ValueError(
                "CQLLoss repeats each step for its sampled actions, and a recurrent module would "
                "take the repeats for further steps. Run that module before the loss, and give the "
                "loss networks that read its features."
            )
        return super().cql_loss(tensordict)


@drop_in
class IQLLoss(TorchRLLoss, objectives.IQLLoss):
    """TorchRL's `IQLLoss` (implicit Q-learning) for continuous actions, `masked`."""

    # 0.14 drops the mask in the critics' term.
    _mask_rules = replace(
        RULES, ensemble_outputs=("td_error",), masks_since=(0, 15), drops_steps=True
    )

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss alone."""
        stored = stored_next(tensordict, self.actor_network)
        result = super().actor_loss(tensordict)
        tensordict.update(stored)
        return result


@drop_in
class ReinforceLoss(TorchRLLoss, objectives.ReinforceLoss):
    """TorchRL's `ReinforceLoss`, `masked`."""

    # Its estimator bootstraps, and writes the terminal states' values.
    _mask_rules = replace(RULES, bootstraps=False)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """TorchRL's losses, for the stored action on every version."""
        keys, actor = self.tensor_keys, self.actor_network
        if not _compat.REINFORCE_DRAWS_ANEW or keys.action not in tensordict:
            return super().forward(tensordict)
        stored, valid = tensordict.select(*actor.out_keys, strict=False), self._validity(tensordict)
        out = super().forward(tensordict)
        params = self.actor_network_params if self.functional else None
        inputs, scored = tensordict.update(stored).copy(), (keys.action, valid)
        dist = distribution(actor, params, inputs, action_mask_keys(actor), scored)
        advantage = tensordict.get(keys.advantage).detach()
        log_prob = Policy(dist, keys.action, valid, advantage.ndim - 1).log_prob(tensordict)
        counted = replace(self._validity(tensordict), group=None)
        loss = counted.reduce(-pad_right(log_prob, advantage.ndim) * advantage, self.reduction)
        return out.set("loss_actor", loss.squeeze(-1))


@drop_in
class GAILLoss(TorchRLLoss, objectives.GAILLoss):
    """TorchRL's `GAILLoss`, `masked`. One mask covers a row's expert and collected step alike."""

    def _batch_statistic(self) -> str | None:
        return "its gradient penalty, a mean over the batch" if self.use_grad_penalty else None


@drop_in
class RNDLoss(TorchRLLoss, _compat.RNDLoss):
    """TorchRL's `RNDLoss`, `masked`. A terminal observation counts. Needs TorchRL 0.14."""

    _mask_rules = replace(RULES, bootstraps=False)

    def _hand_over_mask(self, inputs: TensorDictBase, valid: Validity, is_empty: bool) -> None:
        if valid.group is not None and self.update_fraction < 1:
            raise refuse_group(self, "`update_fraction`, which picks a share of each rank's rows")
        super()._hand_over_mask(inputs, valid, is_empty)
