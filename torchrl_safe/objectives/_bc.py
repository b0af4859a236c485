"""Behaviour cloning."""

from __future__ import annotations

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from .. import _compat
from ..data._keys import require
from ._drop_ins import TorchRLLoss
from ._shared.logged_actions import score
from ._shared.policy import action_mask_keys, samplers
from ._shared.signatures import drop_in


@drop_in
class BCLoss(TorchRLLoss, _compat.BCLoss):
    """TorchRL's `BCLoss`, `masked`, which clones discrete actions too. Needs TorchRL 0.13.

    For a probabilistic actor and index or one-hot actions, the loss is the cross-entropy over the
    legal actions. A state with none trains nothing.

    It takes TorchRL's arguments, and `loss_mask_key`, `fill` and `agent_keys` as `masked` does.
    """

    _bootstraps = False
    target_actor_network_params: TensorDictBase  # TorchRL warns if it is not declared

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """`"loss_bc"`."""
        actor, keys = self.actor_network, self.tensor_keys
        if not self._clones_choices(require(tensordict, keys.action, "action")):
            return super().forward(tensordict)
        valid = self._validity(tensordict)
        pad_key = getattr(keys, "pad_mask", None)
        if pad_key is not None and tensordict.get(pad_key, None) is not None:
            valid = valid.within_entry(tensordict, pad_key, invert=True)
        log_prob, acting = score(actor, self.actor_network_params, tensordict, valid, keys.action)
        return TensorDict(loss_bc=acting.reduce(-log_prob, self.reduction))

    def _clones_choices(self, action: Tensor) -> bool:
        """TorchRL would take the cross-entropy of a sample, or count rows with no legal action."""
        actor = self.actor_network
        if self.loss_function not in (None, "cross_entropy") or not samplers(actor):
            return False
        return isinstance(action, Tensor) and (
            not action.is_floating_point() or bool(action_mask_keys(actor))
        )
