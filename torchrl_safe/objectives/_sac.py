"""Soft actor-critic for discrete actions (Christodoulou 2019)."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl import objectives

from .. import _compat
from ..data._entries import leaves
from ..data._keys import require
from ..data._recurrence import under_vmap
from ..data._validity import Validity
from ..distributions import MaskedCategorical
from ..distributions._adapt import as_masked, check_legal, validates
from ..functional._checks import check_choice
from ..functional._critics import DISTANCES, chosen_value, distance, lowest
from ..functional._mask import widen
from ._shared import loose_tensors
from ._shared.masked_loss import MaskedLoss
from ._shared.parameters import may_vary
from ._shared.perceptrons import Perceptron
from ._shared.policy import action_mask_keys, distribution
from ._shared.signatures import drop_in
from ._shared.targets import bootstrap, priority_weight


@drop_in
class DiscreteSACLoss(MaskedLoss, objectives.DiscreteSACLoss):
    """TorchRL's `DiscreteSACLoss`, summed over the legal actions and the steps that count.

    It never reads an illegal action's Q-value, and nothing in a terminated step's next observation
    does harm. A row with no legal action is left out of the actor and temperature terms; the
    critics still learn from it, as action 0.

    `target_entropy="auto"` is `target_entropy_weight * log(legal actions)`, state by state, where
    TorchRL counts all the actions: a masked policy may be unable to reach that, and alpha would
    grow without bound.

    It takes TorchRL's arguments, and the four that `PPOLoss` adds.
    """

    def __init__(self, *args: Any, target_entropy: str | float = "auto", **kwargs: Any) -> None:
        if isinstance(target_entropy, str):
            check_choice("target_entropy", target_entropy, ("auto",))
        super().__init__(*args, target_entropy=target_entropy, **kwargs)
        check_choice("loss_function", self.loss_function, DISTANCES)
        self._targets_legal_actions = isinstance(target_entropy, str)
        self._action_mask_keys = action_mask_keys(self.actor_network)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The losses and metrics of TorchRL's class. Writes the priorities, 0 where masked."""
        valid, alpha = self._validity(tensordict), self._alpha
        weight = priority_weight(self, tensordict)
        target = self._target(tensordict, valid, alpha)
        inputs = valid.inputs(tensordict, self.actor_network, self.qvalue_network)
        q = self._q_values(inputs, self.qvalue_network_params)
        dist = self._policy(inputs.copy(), valid)
        acting = valid.within(~dist.empty)

        loss_qvalue, td_error = self._fit_critics(tensordict, q, target, dist, acting)
        loss_actor = -_soft_value(dist, self._frozen(q, inputs), alpha)
        entropy = acting.clear(dist.entropy().detach())
        loss_alpha = self.log_alpha * (entropy - self._entropy_target(dist))

        tensordict.set(self.tensor_keys.priority, valid.clear(td_error))
        losses = {
            "loss_actor": acting.reduce(loss_actor, self.reduction, weight),
            "loss_qvalue": valid.reduce(loss_qvalue, self.reduction, weight),
            "loss_alpha": acting.reduce(loss_alpha, self.reduction, weight),
        }
        scalars = {"alpha": alpha, "entropy": acting.mean(entropy)}
        return _compat.with_scalars(self, losses, scalars, tensordict.batch_size)

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss alone, and the expected log-prob of each state."""
        valid, weight = self._validity(tensordict), priority_weight(self, tensordict)
        inputs = valid.inputs(tensordict, self.actor_network, self.qvalue_network)
        dist = self._policy(inputs.copy(), valid)
        q = self._q_values(inputs, self.qvalue_network_params.detach())
        acting = valid.within(~dist.empty)
        loss = acting.reduce(-_soft_value(dist, q, self._alpha), self.reduction, weight)
        is_usual = (dist.num_legal == dist.num_samples) | (not self._targets_legal_actions)
        log_prob = acting.clear(-dist.entropy().detach())
        return loss, {
            "log_prob": loose_tensors.vouch(log_prob, acting.clear(is_usual, False).all())
        }

    def alpha_loss(self, log_prob: Tensor, tensordict: TensorDictBase | None = None) -> Tensor:
        """The temperature's loss in each state, from the log-probs that `actor_loss` gave.

        They do not say what was masked, so if anything was, pass the same `tensordict` too.
        """
        if tensordict is None:
            loose_tensors.check(self, "alpha_loss", log_prob)
            return -self.log_alpha * (log_prob + self.target_entropy)
        valid = self._validity(tensordict)
        with torch.no_grad():
            dist = self._policy(valid.inputs(tensordict, self.actor_network), valid)
        return -self.log_alpha * valid.within(~dist.empty).clear(
            log_prob + self._entropy_target(dist)
        )

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss alone, and the TD error of each step."""
        valid, weight = self._validity(tensordict), priority_weight(self, tensordict)
        target = self._target(tensordict, valid, self._alpha)
        inputs = valid.inputs(tensordict, self.actor_network, self.qvalue_network)
        q = self._q_values(inputs, self.qvalue_network_params)
        dist = self._policy(inputs, valid)
        loss, td_error = self._fit_critics(tensordict, q, target, dist, valid.within(~dist.empty))
        return valid.reduce(loss, self.reduction, weight), {"td_error": valid.clear(td_error)}

    @property
    def _alpha(self) -> Tensor:
        # TorchRL rebinds `.data` here, which under torch.compile cuts off log_alpha's gradient.
        with torch.no_grad():
            if self.min_log_alpha is not None or self.max_log_alpha is not None:
                self.log_alpha.clamp_(self.min_log_alpha, self.max_log_alpha)
            return self.log_alpha.exp()

    @torch.no_grad()
    def _target(self, data: TensorDictBase, valid: Validity, alpha: Tensor) -> Tensor:
        networks, counted = (self.actor_network, self.qvalue_network), valid
        if self.skip_done_states:
            counted = valid.continuing(data, self.tensor_keys, stop_at_done=True)
        inputs = counted.next_inputs(data, self.tensor_keys, *networks)
        dist = self._policy(inputs, counted)  # first, since a critic may read what it writes
        q = self._q_values(inputs, self.target_qvalue_network_params)
        return bootstrap(self, data, valid, counted.clear(_soft_value(dist, q, alpha)))

    def _fit_critics(
        self,
        data: TensorDictBase,
        q: Tensor,
        target: Tensor,
        dist: MaskedCategorical,
        acting: Validity,
    ) -> tuple[Tensor, Tensor]:
        """The critics' summed distance at each step, and their largest TD error."""
        action = require(data, self.tensor_keys.action, "action")
        chosen = chosen_value(q, action, acting, self.action_space, is_ensemble=True)
        if validates(dist):
            is_index = self.action_space == "categorical"
            index = action.reshape(dist.batch_shape) if is_index else action.float().argmax(-1)
            check_legal(dist, index, acting)
        target = target.to(chosen.dtype).expand_as(chosen)
        td_error = (chosen.detach() - target).abs().amax(0)
        return distance(chosen, target, self.loss_function).sum(0), td_error

    def _entropy_target(self, dist: MaskedCategorical) -> Tensor:
        if not self._targets_legal_actions or dist.num_samples == 1:
            return self.target_entropy
        # Scaling the buffer, which holds weight * log(all actions), keeps checkpoints TorchRL's.
        return self.target_entropy * (dist.num_legal.log() / math.log(dist.num_samples))

    def _policy(self, inputs: TensorDictBase, valid: Validity) -> MaskedCategorical:
        actor, params = self.actor_network, self.actor_network_params
        dist = distribution(actor, params, inputs, self._action_mask_keys)
        valid.check_fits(dist.batch_shape)
        return as_masked(dist)

    def _q_values(self, inputs: TensorDictBase, params: Any) -> Tensor:
        """`[critics, ..., actions]`."""
        network, key = self.qvalue_network, self.tensor_keys.action_value
        perceptron = Perceptron.of(network, key)
        q = None if perceptron is None else perceptron.run(params, inputs)
        if q is None:
            inputs = inputs.select(*network.in_keys, strict=False)
            outputs = under_vmap([network], self._vmap_qnetworkN0, inputs, params)
            q = require(outputs, key, "action_value")
        return widen(q)

    def _frozen(self, q: Tensor, inputs: TensorDictBase) -> Tensor:
        """Q-values for the actor's loss, which trains an upstream encoder but not the critics.

        TorchRL runs the critics again. That is skipped where it is sure to change nothing.
        """
        network = self.qvalue_network
        has_encoder = any(leaf.tensor.requires_grad for leaf in leaves(inputs, network.in_keys))
        if has_encoder or self.deactivate_vmap or may_vary(self, network):
            return self._q_values(inputs, self.qvalue_network_params.detach())
        return q.detach()


def _soft_value(dist: MaskedCategorical, q: Tensor, alpha: Tensor) -> Tensor:
    """`E[min Q] + α·H`, over the legal actions."""
    if q.shape[1:] != (*dist.batch_shape, dist.num_samples):
        raise ValueError(
            f"`action_value` has shape {tuple(q.shape[1:])}, but must have that of the "
            f"actor's logits, {(*dist.batch_shape, dist.num_samples)}."
        )
    # As in TorchRL, a subclass's own `entropy` has no say in the objective.
    return dist.expectation(lowest(q)) + alpha * MaskedCategorical.entropy(dist)
