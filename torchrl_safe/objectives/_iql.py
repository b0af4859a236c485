"""Implicit Q-learning for discrete actions (Kostrikov et al. 2022)."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import dispatch
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl import objectives

from .. import _compat
from ..functional._checks import check_choice
from ..functional._critics import DISTANCES, chosen_value, distance, lowest
from ..functional._mask import widen
from ..masking._entries import path, require
from ..masking._inputs import Network, inputs, make_finite, next_inputs
from ..masking._reading import Reading, priority_weight
from ..masking._rules import Rules
from ..masking._signatures import drop_in
from ..masking._validity import Validity
from ..networks._calling import holding
from ..networks._logged_actions import score
from ..networks._unrolling import unrolled
from ._objective import Objective, bootstrap

_LARGEST_WEIGHT = 100


@drop_in
class DiscreteIQLLoss(Objective, objectives.DiscreteIQLLoss):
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
        self._spare_memory_from_vmap()

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The losses and the metric of TorchRL's class. Writes the priorities, 0 where masked."""
        batch, log_prob, acting = self._score(tensordict)
        losses = {"loss_actor": self._fit_actor(batch, acting, log_prob)}
        losses["loss_qvalue"], td_error = self._fit_critics(batch, acting)
        losses["loss_value"] = self._fit_value(batch, acting)
        tensordict.set(self.tensor_keys.priority, td_error.amax(0))

        scalars = {"entropy": -acting.mean(log_prob.detach())}
        return _compat.with_scalars(self, losses, scalars, tensordict.batch_size)

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss alone."""
        batch, log_prob, acting = self._score(tensordict)
        return self._fit_actor(batch, acting, log_prob), {}

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss alone, and each one's squared TD error."""
        batch, _, acting = self._score(tensordict)
        loss, td_error = self._fit_critics(batch, acting)
        return loss, {"td_error": td_error}

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The value network's loss alone."""
        batch, _, acting = self._score(tensordict)
        return self._fit_value(batch, acting), {}

    def _score(self, data: TensorDictBase) -> tuple[Reading, Tensor, Validity]:
        """The batch, the stored actions' log-probs, and the rows that have a legal action."""
        batch, actor, params = self._reading(data), self.actor_network, self.actor_network_params
        return batch, *score(actor, params, batch, self.tensor_keys.action)

    def _fit_actor(self, batch: Reading, acting: Validity, log_prob: Tensor) -> Tensor:
        """Cloning, with each action weighed by `exp(temperature · advantage)`."""
        q = lowest(self._chosen(batch, acting, self.target_qvalue_network_params))
        with torch.no_grad():
            value = self._value(batch, acting, q.shape)
        weight = (self.temperature * (q - value)).clamp_max(math.log(_LARGEST_WEIGHT)).exp()
        batch.data.set(self.tensor_keys.log_prob, log_prob.detach())
        return acting.reduce(-weight * log_prob, self.reduction, priority_weight(self, batch.data))

    def _fit_critics(self, batch: Reading, acting: Validity) -> tuple[Tensor, Tensor]:
        """The critics' summed distance to `r + γ·V(s')`, and each one's squared error."""
        keys, network, params = self.tensor_keys, self.value_network, self.value_network_params
        later = unrolled(next_inputs(batch, network), batch, network, params)
        with torch.no_grad(), holding(network, params):
            next_value = require(network(later), keys.value, "value").squeeze(-1)
            target = bootstrap(self, batch, acting, next_value)
        q = self._chosen(batch, acting, self.qvalue_network_params)
        loss = distance(q, target.expand_as(q), self.loss_function).sum(0)
        td_error = (q - target).detach().square()
        return acting.reduce(loss, self.reduction, priority_weight(self, batch.data)), td_error

    def _fit_value(self, batch: Reading, acting: Validity) -> Tensor:
        """The expectile regression of `V(s)` on the target critics' `Q(s, a)`."""
        with torch.no_grad():
            q = lowest(self._chosen(batch, acting, self.target_qvalue_network_params))
        loss = self.loss_value_diff(q - self._value(batch, acting, q.shape), self.expectile)
        return acting.reduce(loss, self.reduction, priority_weight(self, batch.data))

    def _chosen(self, batch: Reading, acting: Validity, params: TensorDictBase) -> Tensor:
        """Each critic's `Q(s, a)`, `[critics, ...]`."""
        keys, now = self.tensor_keys, self._inputs(batch, acting, self.qvalue_network)
        outputs, action = self._vmap_qvalue_networkN0(now, params), batch.data.get(keys.action)
        q = widen(require(outputs, keys.state_action_value, "state_action_value"))
        q = chosen_value(q, action, acting, self.action_space, is_ensemble=True)
        return acting.clear(q.movedim(0, -1)).movedim(-1, 0)

    def _value(self, batch: Reading, acting: Validity, shape: torch.Size) -> Tensor:
        with holding(self.value_network, self.value_network_params):
            outputs = self.value_network(self._inputs(batch, acting, self.value_network))
        value = require(outputs, self.tensor_keys.value, "value")
        if value.shape != (*shape, 1):
            raise ValueError(
                f"`value_network` must give one value for each action taken, {(*shape, 1)}; found "
                f"{tuple(value.shape)}."
            )
        return acting.clear(widen(value.squeeze(-1)))

    def _inputs(self, batch: Reading, acting: Validity, network: Network) -> TensorDictBase:
        now = inputs(batch, network)
        make_finite(now, acting, network.in_keys)
        return now.select(*network.in_keys, strict=False)

    def _data_keys(self) -> list[NestedKey]:
        """TorchRL's list lacks the next inputs that only the value network reads."""
        later = [path("next", key) for key in self.value_network.in_keys]
        return list(dict.fromkeys([*super()._data_keys(), *later]))
