"""Implicit Q-learning for discrete actions (Kostrikov et al. 2022)."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl import objectives

from .. import _compat
from ..data._keys import path, require
from ..data._recurrence import under_vmap
from ..data._validity import Validity
from ..functional._checks import check_choice
from ..functional._critics import DISTANCES, chosen_value, distance, lowest
from ..functional._mask import widen
from ._shared.logged_actions import score
from ._shared.masked_loss import MaskedLoss
from ._shared.parameters import holding
from ._shared.rules import Rules
from ._shared.signatures import drop_in
from ._shared.targets import bootstrap, priority_weight

_LARGEST_WEIGHT = 100


@drop_in
class DiscreteIQLLoss(MaskedLoss, objectives.DiscreteIQLLoss):
    """TorchRL's `DiscreteIQLLoss`, over the legal actions and the steps that count.

    The action mask is that of the actor's distribution. No Q-value but the stored action's is
    read, and a state with no legal action trains nothing.

    It takes TorchRL's arguments, `deactivate_vmap` as `IQLLoss` does, and `loss_mask_key`, `fill`,
    `group` and `agent_keys` as `PPOLoss` does.
    """

    _mask_rules = Rules(ensemble_outputs=("td_error",))

    def __init__(self, *args: Any, deactivate_vmap: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_choice("loss_function", self.loss_function, DISTANCES)
        self.deactivate_vmap = deactivate_vmap
        self._make_vmap()

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The losses and the metric of TorchRL's class. Writes the priorities, 0 where masked."""
        log_prob, acting = self._score(tensordict)
        losses = {"loss_actor": self._fit_actor(tensordict, acting, log_prob)}
        losses["loss_qvalue"], td_error = self._fit_critics(tensordict, acting)
        losses["loss_value"] = self._fit_value(tensordict, acting)
        tensordict.set(self.tensor_keys.priority, td_error.amax(0))

        scalars = {"entropy": -acting.mean(log_prob.detach())}
        return _compat.with_scalars(self, losses, scalars, tensordict.batch_size)

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss alone."""
        log_prob, acting = self._score(tensordict)
        return self._fit_actor(tensordict, acting, log_prob), {}

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss alone, and each one's squared TD error."""
        loss, td_error = self._fit_critics(tensordict, self._score(tensordict)[1])
        return loss, {"td_error": td_error}

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The value network's loss alone."""
        return self._fit_value(tensordict, self._score(tensordict)[1]), {}

    def _score(self, data: TensorDictBase) -> tuple[Tensor, Validity]:
        actor, params = self.actor_network, self.actor_network_params
        return score(actor, params, data, self._validity(data), self.tensor_keys.action)

    def _fit_actor(self, data: TensorDictBase, acting: Validity, log_prob: Tensor) -> Tensor:
        q = lowest(self._chosen(data, acting, self.target_qvalue_network_params))
        with torch.no_grad():
            value = self._value(data, acting, q.shape)
        weight = (self.temperature * (q - value)).clamp_max(math.log(_LARGEST_WEIGHT)).exp()
        data.set(self.tensor_keys.log_prob, log_prob.detach())
        return acting.reduce(-weight * log_prob, self.reduction, priority_weight(self, data))

    def _fit_critics(self, data: TensorDictBase, acting: Validity) -> tuple[Tensor, Tensor]:
        keys, network = self.tensor_keys, self.value_network
        with torch.no_grad(), holding(network, self.value_network_params):
            later = network(self._validity(data).next_inputs(data, keys, network))
            target = bootstrap(self, data, acting, require(later, keys.value, "value").squeeze(-1))
        q = self._chosen(data, acting, self.qvalue_network_params)
        loss = distance(q, target.expand_as(q), self.loss_function).sum(0)
        td_error = (q - target).detach().square()
        return acting.reduce(loss, self.reduction, priority_weight(self, data)), td_error

    def _fit_value(self, data: TensorDictBase, acting: Validity) -> Tensor:
        with torch.no_grad():
            q = lowest(self._chosen(data, acting, self.target_qvalue_network_params))
        loss = self.loss_value_diff(q - self._value(data, acting, q.shape), self.expectile)
        return acting.reduce(loss, self.reduction, priority_weight(self, data))

    def _chosen(self, data: TensorDictBase, acting: Validity, params: Any) -> Tensor:
        """Each critic's `Q(s, a)`, `[critics, ...]`."""
        keys, inputs = self.tensor_keys, self._inputs(data, acting, self.qvalue_network)
        outputs = under_vmap([self.qvalue_network], self._vmap_qvalue_networkN0, inputs, params)
        q = widen(require(outputs, keys.state_action_value, "state_action_value"))
        q = chosen_value(q, data.get(keys.action), acting, self.action_space, is_ensemble=True)
        return acting.clear(q.movedim(0, -1)).movedim(-1, 0)

    def _value(self, data: TensorDictBase, acting: Validity, shape: torch.Size) -> Tensor:
        with holding(self.value_network, self.value_network_params):
            outputs = self.value_network(self._inputs(data, acting, self.value_network))
        value = require(outputs, self.tensor_keys.value, "value")
        if value.shape != (*shape, 1):
            raise ValueError(
                f"`value_network` must give one value for each action taken, {(*shape, 1)}; found "
                f"{tuple(value.shape)}."
            )
        return acting.clear(widen(value.squeeze(-1)))

    def _inputs(self, data: TensorDictBase, acting: Validity, network: Any) -> TensorDictBase:
        inputs = self._validity(data).inputs(data, network)
        acting.make_finite(inputs, network.in_keys)
        return inputs.select(*network.in_keys, strict=False)

    def _data_keys(self) -> list[Any]:
        """TorchRL's list lacks the next inputs that only the value network reads."""
        later = [path("next", key) for key in self.value_network.in_keys]
        return list(dict.fromkeys([*super()._data_keys(), *later]))
