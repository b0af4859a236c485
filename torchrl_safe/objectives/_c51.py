"""Distributional Q-learning: C51 (Bellemare et al. 2017), with a double-DQN choice."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl import objectives

from ..functional._critics import chosen_value
from ..functional._mask import widen
from ..functional._q_values import project
from ..masking._entries import require
from ..masking._inputs import inputs, next_inputs
from ..masking._reading import Reading, priority_weight
from ..masking._signatures import drop_in
from ..masking._teams import UNLIKE_REWARDS, shared, teams_own
from ..masking._validity import Validity, with_ndim
from ..networks._q_function import QFunction, QValues, chooser
from ..networks._unrolling import unrolled
from ._objective import Objective


@drop_in
class DistributionalDQNLoss(Objective, objectives.DistributionalDQNLoss):
    """TorchRL's `DistributionalDQNLoss`, over the legal actions and the steps that count.

    The action mask is that of the network's `DistributionalQValueModule`. A state with no legal
    action is worth 0 and trains nothing. The batch may have any shape, and the support may rise in
    uneven steps.

    It takes TorchRL's arguments, and `loss_mask_key`, `fill`, `group` and `agent_keys` as `PPOLoss`
    does. Under a return that the team shares, an agent that is absent from the next state
    has the mixture of the others' distributions there.
    """

    def forward(self, input_tensordict: TensorDictBase) -> TensorDictBase:
        """The cross-entropy, which is also written as the priority, 0 where masked."""
        data, keys, network = input_tensordict, self.tensor_keys, self.value_network
        batch, mask_key = self._reading(data), getattr(chooser(network), "action_mask_key", None)
        evaluate = QFunction(network, keys, mask_key, self.action_space)
        online, targets = self.value_network_params, self.target_value_network_params
        q = evaluate(inputs(batch, network), online, batch.valid, is_trained=True)
        log_probs = _atoms_of(q, require(data, keys.action, "action"))

        with torch.no_grad():
            later = next_inputs(batch, network)
            choice = evaluate(unrolled(later.copy(), batch, network, online), online, batch.staying)
            after = evaluate(unrolled(later, batch, network, targets), targets, batch.staying)
            target = self._target(batch, q.acting, after, choice.best_action())

        loss = q.acting.clear(-(target * log_probs).sum(-1))
        data.set(keys.priority, loss.detach().unsqueeze(-1), inplace=True)
        return TensorDict(loss=q.acting.reduce(loss, self.reduction, priority_weight(self, data)))

    def make_value_estimator(
        self, value_type: Any = None, *, cooperative: bool | None = None, **hyperparams: Any
    ) -> Any:
        """It has no estimator, and keeps `cooperative` itself."""
        self._cooperative = cooperative
        return super().make_value_estimator(value_type, **hyperparams)

    def _target(self, batch: Reading, acting: Validity, after: QValues, best: Tensor) -> Tensor:
        """The probabilities of `r + γ·Z(s', best)` on the support, `[..., atoms]`."""
        data, support = batch.data, widen(self.value_network_params["support"])
        probs = _atoms_of(after, best).exp()
        reward = require(data, batch.key("reward"), "reward")
        if reward.shape not in ((*probs.shape[:-1], 1), (*data.shape, 1)):
            raise ValueError(
                f"`reward` must have one entry for each action taken, {(*probs.shape[:-1], 1)}, "
                f"or for each step; found {tuple(reward.shape)}."
            )
        reward = with_ndim(reward, probs.ndim)
        discount = self.gamma if batch.lengths is None else batch.discount(self.gamma, probs.ndim)
        # Where nothing follows, every atom lands on the reward, whatever its probability.
        going_on = able = batch.bootstraps.within(after.acting.keep)
        if batch.is_team:
            reward, probs = teams_own(reward, batch, UNLIKE_REWARDS), shared(probs, able, data)
            going_on = able.of_steps(data).within(
                batch.bootstraps.clear(able.spread_over(data), True)
            )
        values = acting.clear(widen(reward).expand_as(probs)) + going_on.clear(
            discount * support.expand_as(probs)
        )
        return project(going_on.clear(probs, 1 / len(support)), values, support)


def _atoms_of(q: QValues, action: Tensor) -> Tensor:
    """The `[..., atoms]` log-probs of `action`; 0 where nothing acts."""
    atoms = widen(q.q).movedim(-2, 0)
    chosen = chosen_value(atoms, action, q.acting, q.action_space, legal=q.legal, is_ensemble=True)
    return q.acting.clear(chosen.movedim(0, -1))
