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
from ..distributions import MaskedCategorical
from ..distributions._adapt import as_masked, check_legal
from ..functional._checks import check_choice
from ..functional._critics import DISTANCES, chosen_value, distance, lowest
from ..functional._mask import widen
from ..masking._calls import unmasked
from ..masking._entries import leaves, require
from ..masking._inputs import inputs, next_inputs
from ..masking._reading import LOG_PROB, Reading, priority_weight
from ..masking._signatures import drop_in
from ..masking._validity import Validity
from ..networks._calling import action_mask_keys, distribution, may_vary
from ..networks._perceptrons import Perceptron
from ..networks._unrolling import missing_states, unrolled
from ._objective import bootstrap
from ._temperature import Tempered


@drop_in
class DiscreteSACLoss(Tempered, objectives.DiscreteSACLoss):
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
        batch, alpha = self._reading(tensordict), self._alpha
        valid, weight = batch.valid, priority_weight(self, tensordict)
        target = self._target(batch, alpha)
        now = inputs(batch, self.actor_network, self.qvalue_network)
        q = self._q_values(now, self.qvalue_network_params)
        dist = self._policy(now.copy(), valid)
        acting = valid.within(~dist.empty)

        loss_qvalue, td_error = self._fit_critics(tensordict, q, target, dist, acting)
        loss_actor = -_soft_value(dist, self._frozen(q, now), alpha)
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
        batch = self._reading(tensordict)
        valid, weight = batch.valid, priority_weight(self, tensordict)
        now = inputs(batch, self.actor_network, self.qvalue_network)
        dist = self._policy(now.copy(), valid)
        q = self._q_values(now, self.qvalue_network_params.detach())
        acting = valid.within(~dist.empty)
        loss = acting.reduce(-_soft_value(dist, q, self._alpha), self.reduction, weight)
        return loss, {"log_prob": acting.clear(-dist.entropy().detach())}

    @unmasked
    def alpha_loss(self, log_prob: Tensor, tensordict: TensorDictBase | None = None) -> Tensor:
        """The temperature's loss in each state, from the log-probs that `actor_loss` gave.

        They do not say what was masked, so once anything has been, pass the batch too.
        """
        if tensordict is not None:
            return self._on_rows(self._alpha_term, log_prob, tensordict)
        self._check_nothing_was_masked()
        return -self.log_alpha * (log_prob + self.target_entropy)

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss alone, and the TD error of each step."""
        batch = self._reading(tensordict)
        valid, weight = batch.valid, priority_weight(self, tensordict)
        target = self._target(batch, self._alpha)
        now = inputs(batch, self.actor_network, self.qvalue_network)
        q = self._q_values(now, self.qvalue_network_params)
        dist = self._policy(now, valid)
        loss, td_error = self._fit_critics(tensordict, q, target, dist, valid.within(~dist.empty))
        return valid.reduce(loss, self.reduction, weight), {"td_error": valid.clear(td_error)}

    @property
    def _alpha(self) -> Tensor:
        # TorchRL rebinds `.data` here, which under torch.compile cuts off log_alpha's gradient.
        with torch.no_grad():
            if self.min_log_alpha is not None or self.max_log_alpha is not None:
                self.log_alpha.clamp_(self.min_log_alpha, self.max_log_alpha)
            return self.log_alpha.exp()

    def _alpha_term(self, data: TensorDictBase) -> Tensor:
        batch = self._reading(data)
        with torch.no_grad():
            dist = self._policy(inputs(batch, self.actor_network), batch.valid)
        gap = data.get(LOG_PROB) + self._entropy_target(dist)
        return -self.log_alpha * batch.valid.within(~dist.empty).clear(gap)

    def _has_masks(self, batch: Reading) -> bool:
        """An action mask moves the automatic target entropy, state by state."""
        moves_target = self._targets_legal_actions and bool(self._action_mask_keys)
        return moves_target or super()._has_masks(batch)

    @torch.no_grad()
    def _target(self, batch: Reading, alpha: Tensor) -> Tensor:
        """`r + γ·(E[min Q'] + α·H)` in the next state, `[...]`."""
        actor, critic, params = self.actor_network, self.qvalue_network, self.actor_network_params
        counted = batch
        if self.skip_done_states:
            going_on = batch.valid.within_mask_at(~batch.done, batch.data, batch.key("done"))
            counted = batch.within(going_on)
        later = unrolled(next_inputs(counted, actor, critic), batch, actor, params)
        there = counted.valid_next
        dist = self._policy(later, there)  # first, since a critic may read what it writes
        targets = self.target_qvalue_network_params
        if missing_states(batch, critic):  # each critic has its own
            each = [
                (unrolled(later, batch, critic, own), own[None]) for own in targets.data.unbind(0)
            ]
            q = torch.cat([self._q_values(*pair) for pair in each])
        else:
            q = self._q_values(later, targets)
        return bootstrap(self, batch, batch.valid, there.clear(_soft_value(dist, q, alpha)))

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
        if dist._validate_args:
            is_index = self.action_space == "categorical"
            index = action.reshape(dist.batch_shape) if is_index else action.float().argmax(-1)
            check_legal(dist, index, acting)
        target = target.to(chosen.dtype).expand_as(chosen)
        td_error = (chosen.detach() - target).abs().amax(0)
        return distance(chosen, target, self.loss_function).sum(0), td_error

    def _entropy_target(self, dist: MaskedCategorical) -> Tensor:
        """That of each state, or one number for all."""
        if not self._targets_legal_actions or dist.num_samples == 1:
            return self.target_entropy
        # Scaling the buffer, which holds weight * log(all actions), keeps checkpoints TorchRL's.
        return self.target_entropy * (dist.num_legal.log() / math.log(dist.num_samples))

    def _policy(self, now: TensorDictBase, valid: Validity) -> MaskedCategorical:
        """The actor's distribution over the legal actions. It writes into `now`."""
        actor, params = self.actor_network, self.actor_network_params
        dist = distribution(actor, params, now, self._action_mask_keys)
        valid.check_fits(dist.batch_shape)
        return as_masked(dist)

    def _q_values(self, now: TensorDictBase, params: TensorDictBase) -> Tensor:
        """`[critics, ..., actions]`."""
        network, key = self.qvalue_network, self.tensor_keys.action_value
        perceptron = Perceptron.of(network, key)
        q = None if perceptron is None else perceptron.run(params, now)
        if q is None:
            now = now.select(*network.in_keys, strict=False)
            outputs = self._vmap_qnetworkN0(now, params)
            q = require(outputs, key, "action_value")
        return widen(q)

    def _frozen(self, q: Tensor, now: TensorDictBase) -> Tensor:
        """Q-values for the actor's loss, which trains an upstream encoder but not the critics.

        TorchRL runs the critics again. That is skipped where it is sure to change nothing.
        """
        network = self.qvalue_network
        has_encoder = any(leaf.tensor.requires_grad for leaf in leaves(now, network.in_keys))
        if has_encoder or self.deactivate_vmap or may_vary(self, network):
            return self._q_values(now, self.qvalue_network_params.detach())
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
