"""Behaviour cloning."""

from __future__ import annotations

from dataclasses import replace

from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from .. import _compat
from ..distributions import MaskedDistribution
from ..functional._mask import as_bool
from ..masking._entries import require
from ..masking._inputs import Network, make_finite, replaced, samplers
from ..masking._pooling import pooled
from ..masking._reading import Reading
from ..masking._signatures import drop_in
from ..masking._validity import fit
from ..networks._calling import action_mask_keys
from ..networks._logged_actions import score
from ._torchrl_loss import RULES, TorchRLLoss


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
        action, batch = require(data, keys.action, "action"), self._unpadded(data)
        valid = batch.valid
        if self._clones_choices(action):
            log_prob, acting = score(actor, self.actor_network_params, batch, keys.action)
            return TensorDict(loss_bc=acting.reduce(-log_prob, self.reduction))
        if isinstance(action, Tensor) and valid.keep is not None:
            data.set(keys.action, replaced(action, fit(valid.keep, action.shape), "copy"))
        for key in _switch_keys(actor):  # a sample is 0 there too
            is_on = fit(as_bool(require(data, key, "mask", "The actor reads it.")), action.shape)
            data.set(keys.action, replaced(data.get(keys.action), is_on, "zeros"))
        make_finite(data, valid.of_steps(data), actor.in_keys)  # in rows that are all padding
        out = super().forward(data)
        return out if valid.group is None else pooled(self, out, data, valid)

    def _unpadded(self, data: TensorDictBase) -> Reading:
        """The batch without what `pad_mask` marks, which TorchRL then finds as booleans."""
        batch, key = self._reading(data), getattr(self.tensor_keys, "pad_mask", None)
        if key is None:
            return batch
        data.set(key, batch.valid.as_flag(require(data, key, "pad_mask"), key))
        return batch.within(batch.valid.within_entry(data, key, invert=True))

    def _clones_choices(self, action: Tensor) -> bool:
        """TorchRL would take the cross-entropy of a sample, or count rows with no legal action."""
        actor = self.actor_network
        if self.loss_function not in (None, "cross_entropy") or not samplers(actor):
            return False
        return isinstance(action, Tensor) and (
            not action.is_floating_point() or bool(action_mask_keys(actor))
        )


def _switch_keys(actor: Network) -> list[NestedKey]:
    """The mask of the actor's `MaskedDistribution`, if it has one."""
    kinds = [getattr(x.distribution_class, "func", x.distribution_class) for x in samplers(actor)]
    return action_mask_keys(actor) if kinds == [MaskedDistribution] else []
