"""Behaviour cloning."""

from __future__ import annotations

from dataclasses import replace

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from .. import _compat
from ..data._alignment import fit
from ..data._keys import require
from ..data._stand_ins import filled
from ..data._validity import Validity
from ._drop_ins import RULES, TorchRLLoss
from ._shared.logged_actions import score
from ._shared.policy import action_mask_keys, samplers
from ._shared.pooling import pooled
from ._shared.rules import warn_once
from ._shared.signatures import drop_in


@drop_in
class BCLoss(TorchRLLoss, _compat.BCLoss):
    """TorchRL's `BCLoss`, `masked`, which clones discrete actions too. Needs TorchRL 0.13.

    For a probabilistic actor and index or one-hot actions, the loss is the cross-entropy over the
    legal actions. A state with none trains nothing. What `pad_mask` marks is a masked position, at
    which the action may hold anything.

    It takes TorchRL's arguments, and `loss_mask_key`, `fill`, `agent_keys` and `group` as `masked`
    does.
    """

    _mask_rules = replace(RULES, bootstraps=False, pools=True)
    target_actor_network_params: TensorDictBase  # TorchRL warns if it is not declared

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """`"loss_bc"`."""
        actor, keys, data = self.actor_network, self.tensor_keys, tensordict.copy()
        action, valid = require(data, keys.action, "action"), self._unpadded(data)
        if self._clones_choices(action):
            log_prob, acting = score(actor, self.actor_network_params, data, valid, keys.action)
            return TensorDict(loss_bc=acting.reduce(-log_prob, self.reduction))
        if isinstance(action, Tensor) and valid.keep is not None:
            data.set(keys.action, filled(action, fit(valid.keep, action.shape), "copy"))
        out = super().forward(data)
        return out if valid.group is None else pooled(self, out, data, valid)

    def _unpadded(self, data: TensorDictBase) -> Validity:
        """What counts and is not under `pad_mask`, which TorchRL then finds as booleans."""
        valid, key = self._validity(data), getattr(self.tensor_keys, "pad_mask", None)
        if key is None:
            return valid
        if data.get(key, None) is None:
            message = f"The `pad_mask` entry {key!r} is not in the batch, so every action counts."
            warn_once(self, "pad_mask", f"{message} Add it, or correct set_keys(pad_mask=...).")
            return valid
        return valid.within_entry(
            data.set(key, valid.as_flag(data.get(key), key)), key, invert=True
        )

    def _clones_choices(self, action: Tensor) -> bool:
        """TorchRL would take the cross-entropy of a sample, or count rows with no legal action."""
        actor = self.actor_network
        if self.loss_function not in (None, "cross_entropy") or not samplers(actor):
            return False
        return isinstance(action, Tensor) and (
            not action.is_floating_point() or bool(action_mask_keys(actor))
        )
