"""TorchRL's losses that need no more than `masked`. Each keeps TorchRL's own code."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl import objectives

from .. import _compat
from ..data._keys import path
from ..data._recurrence import stored_next
from ..data._validity import Validity
from ..functional._mask import Mask
from ._masked import Masked
from ._shared.mask_options import AUTO_KEYS
from ._shared.signatures import drop_in
from ._shared.skipping import refuse_to_skip


class TorchRLLoss(Masked):
    """Under a static fill, or a mask for each agent, TorchRL reduces under the mask itself.

    Older versions cannot, but some losses there take priority weights, which serve as a mask.
    """

    _reads_mask = True
    # The first TorchRL in which the loss takes every mean under `loss_mask_key`.
    _masks_since = (0, 14)
    _takes_weights = False
    _row_arguments = ("log_prob", "tensordict")  # the second is what CQL calls its log-probs

    def _batch_statistic(self) -> str | None:
        """What the loss takes over the whole batch, whatever its mask."""
        return None

    def _check_reads_mask(self, is_per_agent: bool) -> None:
        reason = self._batch_statistic()
        if reason is not None:
            raise ValueError(f"{self._refusal(is_per_agent)} The cause is {reason}.")
        if self._masks_since > _compat.VERSION and not self._takes_weights:
            raise NotImplementedError(
                f"{self._refusal(is_per_agent)} Or upgrade to TorchRL 0.{self._masks_since[1]}."
            )

    def _hand_over_mask(self, inputs: TensorDictBase, valid: Validity) -> dict[str, Any]:
        inputs.exclude(*AUTO_KEYS, inplace=True)  # which some versions read in any case
        if valid.keep is None:
            return {"_loss_mask_key": None}
        if self._masks_since <= _compat.VERSION:
            return super()._hand_over_mask(inputs, valid)
        if not self._takes_weights:  # nothing counts
            return {"_loss_mask_key": None}
        like = inputs.get(path("next", self.tensor_keys.reward)).squeeze(-1)
        stored = self._priority_weight(inputs)
        weight = valid.clear(torch.ones_like(like) if stored is None else stored)
        # TorchRL divides by their sum.
        inputs.set(self.tensor_keys.priority_weight, Mask(valid.keep.any()).clear(weight, 1))
        return {"use_prioritized_weights": True}


class _SoftActorCritic(TorchRLLoss):
    def alpha_loss(self, log_prob: Tensor, tensordict: TensorDictBase | None = None) -> Tensor:
        """The temperature's loss in each state. If anything is masked, pass the batch too."""
        return super().alpha_loss(log_prob)

    def _check_can_skip(self, data: TensorDictBase) -> None:
        super()._check_can_skip(data)
        if getattr(self, "value_network", None) is not None:  # each critic gets an equal share
            raise refuse_to_skip("value_network", type(self.value_network).__name__)


@drop_in
class SACLoss(_SoftActorCritic, objectives.SACLoss):
    """TorchRL's `SACLoss` for continuous actions, `masked`.

    Like each of these drop-ins, it takes TorchRL's arguments, and `loss_mask_key`, `fill` and
    `agent_keys` as `masked` does.
    """

    _takes_weights = True


@drop_in
class TQCLoss(_SoftActorCritic, _compat.TQCLoss):
    """TorchRL's `TQCLoss`, `masked`. Needs TorchRL 0.14."""


@drop_in
class CrossQLoss(TorchRLLoss, objectives.CrossQLoss):
    """TorchRL's `CrossQLoss`, `masked`. It can only skip."""

    def _batch_statistic(self) -> str:
        return "the batch normalisation in its critics"


@drop_in
class REDQLoss(TorchRLLoss, objectives.REDQLoss):
    """TorchRL's `REDQLoss`, `masked`."""

    _ensemble_outputs = ("loss_actor", "loss_qvalue", "loss_alpha", "state_action_value_actor")


@drop_in
class TD3Loss(TorchRLLoss, objectives.TD3Loss):
    """TorchRL's `TD3Loss`, `masked`."""

    _takes_weights = True
    _ensemble_outputs = ("pred_value", "td_error", "state_action_value_actor")


@drop_in
class TD3BCLoss(TorchRLLoss, objectives.TD3BCLoss):
    """TorchRL's `TD3BCLoss`, `masked`. It can only skip."""

    _ensemble_outputs = ("pred_value", "td_error")

    def _batch_statistic(self) -> str:
        return "the weight of its Q-values, a mean over the batch"


@drop_in
class DDPGLoss(TorchRLLoss, objectives.DDPGLoss):
    """TorchRL's `DDPGLoss`, `masked`."""

    _takes_weights = True


@drop_in
class CQLLoss(TorchRLLoss, objectives.CQLLoss):
    """TorchRL's `CQLLoss` for continuous actions, `masked`."""

    _ensemble_outputs = ("td_error",)
    _masks_since = (0, 15)  # 0.14 averages the conservative term before it masks

    def cql_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The conservative term alone."""
        if self._is_recurrent():
            raise ValueError(
                "CQLLoss repeats each step for its sampled actions, and a recurrent module would "
                "take the repeats for further steps. Run that module before the loss, and give the "
                "loss networks that read its features."
            )
        return super().cql_loss(tensordict)


@drop_in
class IQLLoss(TorchRLLoss, objectives.IQLLoss):
    """TorchRL's `IQLLoss` (implicit Q-learning) for continuous actions, `masked`."""

    _ensemble_outputs = ("td_error",)
    _masks_since = (0, 15)  # 0.14 drops the mask in the critics' term

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss alone."""
        stored = stored_next(tensordict, self.actor_network)
        result = super().actor_loss(tensordict)
        tensordict.update(stored)
        return result


@drop_in
class ReinforceLoss(TorchRLLoss, objectives.ReinforceLoss):
    """TorchRL's `ReinforceLoss`, `masked`."""

    _bootstraps = False  # its estimator does, and writes the terminal states' values


@drop_in
class GAILLoss(TorchRLLoss, objectives.GAILLoss):
    """TorchRL's `GAILLoss`, `masked`. One mask covers a row's expert and collected step alike."""

    def _batch_statistic(self) -> str | None:
        return "its gradient penalty, a mean over the batch" if self.use_grad_penalty else None


@drop_in
class RNDLoss(TorchRLLoss, _compat.RNDLoss):
    """TorchRL's `RNDLoss`, `masked`. A terminal observation counts. Needs TorchRL 0.14."""

    _bootstraps = False
