"""Distributional Q-learning: C51 (Bellemare et al. 2017), with a double-DQN choice."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl import objectives

from ..data._alignment import with_ndim
from ..data._keys import path, require
from ..data._teams import shared, survivors, whole_team
from ..data._validity import Validity
from ..functional._critics import chosen_value
from ..functional._mask import widen
from ..functional._q_values import project
from ._shared.masked_loss import MaskedLoss
from ._shared.q_function import QFunction, QValues, chooser
from ._shared.signatures import drop_in
from ._shared.targets import present, priority_weight


@drop_in
class DistributionalDQNLoss(MaskedLoss, objectives.DistributionalDQNLoss):
    """TorchRL's `DistributionalDQNLoss`, over the legal actions and the steps that count.

    The action mask is that of the network's `DistributionalQValueModule`. A state with no legal
    action is worth 0 and trains nothing. The batch may have any shape, and the support may rise in
    uneven steps.

    It takes TorchRL's arguments, and `loss_mask_key`, `fill`, `group` and `agent_keys` as `PPOLoss`
    does. After `make_value_estimator(cooperative=True)`, an agent that is absent from the next
    state has the mixture of the others' distributions there.
    """

    def forward(self, input_tensordict: TensorDictBase) -> TensorDictBase:
        """The cross-entropy, which is also written as the priority, 0 where masked."""
        data, keys, network = input_tensordict, self.tensor_keys, self.value_network
        valid, mask_key = self._validity(data), getattr(chooser(network), "action_mask_key", None)
        evaluate = QFunction(network, keys, mask_key, self.action_space)
        q = evaluate(valid.inputs(data, network), self.value_network_params, valid, is_trained=True)
        log_probs = _atoms_of(q, require(data, keys.action, "action"))

        with torch.no_grad():
            later = valid.next_inputs(data, keys, network)
            best = evaluate(later.copy(), self.value_network_params, valid).best_action()
            after = evaluate(later, self.target_value_network_params, valid)
            target = self._target(data, q.acting, after, best)

        loss = q.acting.clear(-(target * log_probs).sum(-1))
        data.set(keys.priority, loss.detach().unsqueeze(-1), inplace=True)
        return TensorDict(loss=q.acting.reduce(loss, self.reduction, priority_weight(self, data)))

    def make_value_estimator(
        self, value_type: Any = None, *, cooperative: bool | None = None, **hyperparams: Any
    ) -> Any:
        """It has no estimator, and keeps `cooperative` itself."""
        self._cooperative = cooperative
        return super().make_value_estimator(value_type, **hyperparams)

    def _target(
        self, data: TensorDictBase, acting: Validity, after: QValues, best: Tensor
    ) -> Tensor:
        """The probabilities of `r + γ·Z(s', best)` on the support."""
        keys, support = self.tensor_keys, widen(self.value_network_params["support"])
        probs = _atoms_of(after, best).exp()
        reward = require(data, path("next", keys.reward), "reward")
        if reward.shape != (*probs.shape[:-1], 1):
            raise ValueError(
                f"`reward` must have one entry for each action taken, {(*probs.shape[:-1], 1)}; "
                f"found {tuple(reward.shape)}."
            )
        discount = self.gamma
        if (steps := data.get(keys.steps_to_next_obs, None)) is not None:
            discount = discount ** acting.clear(with_ndim(steps, probs.ndim))
        # Where nothing follows, every atom lands on the reward, whatever its probability.
        going_on = acting.continuing(data, keys).within(after.acting.keep)
        if acting.team is not None:
            there: Any = survivors(present(self, data, acting), data, keys)
            able = there.within(after.acting.keep)
            probs = shared(probs, able, data)
            going_on = whole_team(able, data).within(there.clear(able.keep, True))
        values = acting.clear(widen(reward)) + going_on.clear(discount * support.expand_as(probs))
        return project(going_on.clear(probs, 1 / len(support)), values, support)


def _atoms_of(q: QValues, action: Tensor) -> Tensor:
    """The `[..., atoms]` log-probs of `action`; 0 where nothing acts."""
    options: Any = {"legal": q.legal, "is_ensemble": True}
    chosen = chosen_value(widen(q.q).movedim(-2, 0), action, q.acting, q.action_space, **options)
    return q.acting.clear(chosen.movedim(0, -1))
