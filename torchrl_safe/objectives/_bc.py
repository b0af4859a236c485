"""Behaviour cloning."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from .. import _compat
from ..data._alignment import fit
from ..data._keys import require
from ..data._stand_ins import filled
from ..data._teams import whole_team
from ..data._validity import Validity
from ..distributions import MaskedDistribution
from ..functional._mask import as_bool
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
        for key in _switch_keys(actor):  # a sample is 0 there too
            is_on = fit(as_bool(require(data, key, "mask", "The actor reads it.")), action.shape)
            data.set(keys.action, filled(data.get(keys.action), is_on, "zeros"))
        whole_team(valid, data).make_finite(data, actor.in_keys)  # in rows that are all padding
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


def _switch_keys(actor: Any) -> list[NestedKey]:
    """The mask of the actor's `MaskedDistribution`, if it has one."""
    kinds = [getattr(x.distribution_class, "func", x.distribution_class) for x in samplers(actor)]
    return action_mask_keys(actor) if kinds == [MaskedDistribution] else []
