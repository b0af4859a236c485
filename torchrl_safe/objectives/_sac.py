"""Soft actor-critic for discrete actions (Christodoulou 2019)."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl import objectives
from torchrl.objectives.utils import distance_loss

from ..distributions import MaskedCategorical
from ..distributions._adapt import as_masked
from ..functional._checks import assert_async, check_choice
from ..functional._mask import Mask, widen
from ._estimator_core import MaskedEstimator
from ._loss import MaskedLoss
from ._parameters import find_slots, for_each_member, is_plain
from ._perceptron import run_perceptrons
from ._validity import Validity, leaves, path, require


class DiscreteSACLoss(MaskedLoss, objectives.DiscreteSACLoss):
    """TorchRL's `DiscreteSACLoss`, summed over the legal actions and the steps that count.

    It reads neither an illegal action's Q-value nor a terminated step's next observation. A row
    with no legal action is left out of the actor and temperature terms; the critics still learn
    from it, as action 0.

    `target_entropy="auto"` is `target_entropy_weight * log(legal actions)`, state by state, where
    TorchRL counts all the actions: a masked policy may be unable to reach that, and alpha would
    grow without bound.

    It takes TorchRL's arguments, and `loss_mask_key` and `group` as `PPOLoss` does.
    """

    def __init__(self, *args: Any, target_entropy: str | float = "auto", **kwargs: Any) -> None:
        if isinstance(target_entropy, str):
            check_choice("target_entropy", target_entropy, ("auto",))
        super().__init__(*args, target_entropy=target_entropy, **kwargs)
        check_choice("loss_function", self.loss_function, ("l1", "l2", "smooth_l1"))
        self._targets_legal_actions = isinstance(target_entropy, str)
        self._critic_is_plain = is_plain(self.qvalue_network)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The losses and metrics of TorchRL's class. Writes the priorities, 0 where masked."""
        valid, alpha = self._validity(tensordict), self._alpha
        weight = self._maybe_get_priority_weight(tensordict)
        inputs, dist, q = self._evaluate(tensordict, valid, self.qvalue_network_params)
        acting = valid.within(~dist.empty)

        loss_qvalue, td_error = self._critic_terms(tensordict, valid, acting, dist, q, alpha)
        loss_actor = acting.clear(_soft_cost(dist, self._frozen(q, inputs), alpha))
        entropy = acting.clear(dist.entropy().detach())
        loss_alpha = self.log_alpha * acting.clear(entropy - self._entropy_target(dist))

        tensordict.set(self.tensor_keys.priority, td_error)
        losses = {
            "loss_actor": acting.reduce(loss_actor, self.reduction, weight),
            "loss_qvalue": valid.reduce(loss_qvalue, self.reduction, weight),
            "loss_alpha": acting.reduce(loss_alpha, self.reduction, weight),
        }
        scalars = {"alpha": alpha, "entropy": acting.reduce(entropy, "mean")}
        if self.reduction != "none":
            return TensorDict(losses | scalars, [])
        out = TensorDict(losses, tensordict.batch_size)
        if self.scalar_output_mode == "non_tensor":
            for name, scalar in scalars.items():
                out.set_non_tensor(name, scalar)
        return out

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss alone, and the expected log-prob of each state."""
        valid = self._validity(tensordict)
        _, dist, q = self._evaluate(tensordict, valid, self._cached_detached_qvalue_params)
        acting, weight = valid.within(~dist.empty), self._maybe_get_priority_weight(tensordict)
        loss = acting.reduce(acting.clear(_soft_cost(dist, q, self._alpha)), self.reduction, weight)
        return loss, {"log_prob": acting.clear(-dist.entropy().detach())}

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss alone, and the TD error of each step."""
        valid, weight = self._validity(tensordict), self._maybe_get_priority_weight(tensordict)
        _, dist, q = self._evaluate(tensordict, valid, self.qvalue_network_params)
        acting = valid.within(~dist.empty)
        loss, td_error = self._critic_terms(tensordict, valid, acting, dist, q, self._alpha)
        return valid.reduce(loss, self.reduction, weight), {"td_error": td_error}

    @property
    def _alpha(self) -> Tensor:
        # TorchRL rebinds `.data` here, which under torch.compile cuts off log_alpha's gradient.
        with torch.no_grad():
            if self.min_log_alpha is not None or self.max_log_alpha is not None:
                self.log_alpha.clamp_(self.min_log_alpha, self.max_log_alpha)
            return self.log_alpha.exp()

    def _evaluate(
        self, data: TensorDictBase, valid: Validity, q_params: Any
    ) -> tuple[TensorDictBase, MaskedCategorical, Tensor]:
        """The critics' inputs, the policy, and `[critics, ..., actions]` Q-values."""
        actor_keys, critic_keys = self.actor_network.in_keys, self.qvalue_network.in_keys
        keys = [*actor_keys, *[key for key in critic_keys if key not in actor_keys]]
        data = valid.clear_inputs(data, keys, self.actor_network, self.qvalue_network)
        # Selected first, since the actor may overwrite what the critics read.
        inputs = data.select(*critic_keys, strict=False)
        q = self._q_values(inputs, q_params)
        dist = as_masked(self._actor_dist(data, self.actor_network_params))
        valid.check_fits(dist.batch_shape)
        if q.shape[1:] != (*dist.batch_shape, dist.num_samples):
            raise ValueError(
                f"`action_value` has shape {tuple(q.shape[1:])}, but must have that of the "
                f"actor's logits, {(*dist.batch_shape, dist.num_samples)}."
            )
        return inputs, dist, q

    def _q_values(self, inputs: TensorDictBase, params: Any) -> Tensor:
        network, key = self.qvalue_network, self.tensor_keys.action_value

        def run() -> Tensor:
            return require(network(inputs.copy()), key, "action_value")

        if self._critic_is_plain:
            if (q := run_perceptrons(network, params, inputs, key)) is not None:
                return widen(q)
            # On a CPU a loop beats vmap.
            can_loop = self.log_alpha.is_cpu and self._vmap_randomness != "same"
            if can_loop and (slots := find_slots(network, params)):
                return widen(for_each_member(slots, run))
        return widen(require(self._vmap_qnetworkN0(inputs, params), key, "action_value"))

    def _frozen(self, q: Tensor, inputs: TensorDictBase) -> Tensor:
        """Q-values for the actor's loss, which trains an upstream encoder but not the critics."""
        if any(leaf.requires_grad for _, leaf in leaves(inputs, list(inputs.keys()))):
            return self._q_values(inputs, self._cached_detached_qvalue_params)
        return q.detach()

    def _critic_terms(
        self,
        data: TensorDictBase,
        valid: Validity,
        acting: Validity,
        dist: MaskedCategorical,
        q: Tensor,
        alpha: Tensor,
    ) -> tuple[Tensor, Tensor]:
        chosen = self._chosen(q, require(data, self.tensor_keys.action, "action"), acting, dist)
        target = self._target(data, valid, alpha).to(chosen.dtype).expand_as(chosen)
        td_error = (chosen.detach() - target).abs().amax(0)
        loss = distance_loss(chosen, target, self.loss_function).sum(0)
        return valid.clear(loss), valid.clear(td_error)

    def _chosen(
        self, q: Tensor, action: Tensor, acting: Validity, dist: MaskedCategorical
    ) -> Tensor:
        """Each critic's value of the stored action, or of action 0 where there was no choice."""
        is_index = self.action_space == "categorical"
        if is_index and action.shape == (*dist.batch_shape, 1):
            action = action.squeeze(-1)
        expected = dist.batch_shape if is_index else q.shape[1:]
        if action.shape != expected:
            raise ValueError(
                f"`action` has shape {tuple(action.shape)}, but action_space="
                f"{self.action_space!r} needs {tuple(expected)}. Use 'categorical' for indices "
                "and 'one-hot' for one-hot actions."
            )
        if dist._validate_args:
            index = action if is_index else action.float().argmax(-1)
            dist.log_prob(dist._encode(acting.clear(index, dist._decode(dist.mode))))
        if is_index:
            index = acting.clear(action).long()
            assert_async(
                index.clamp(0, dist.num_samples - 1) == index,
                "`action` holds an index outside the action space at a step that counts.",
            )
            return q.gather(-1, index.unsqueeze(-1).expand(*q.shape[:-1], 1)).squeeze(-1)
        first = torch.arange(dist.num_samples, device=q.device) == 0
        one_hot = acting.clear(action.to(q.dtype), first.to(q.dtype))
        return (Mask(one_hot != 0).clear(q) * one_hot).sum(-1)

    @torch.no_grad()
    def _target(self, data: TensorDictBase, valid: Validity, alpha: Tensor) -> Tensor:
        continuing = valid.continuing(data, self.tensor_keys, stop_at_done=self.skip_done_states)
        _, dist, q = self._evaluate(data.get("next"), continuing, self.target_qvalue_network_params)
        next_value = continuing.clear(-_soft_cost(dist, q, alpha)).unsqueeze(-1)

        estimator = self.value_estimator
        if isinstance(estimator, MaskedEstimator):
            return estimator.value_estimate(data, next_value=next_value).squeeze(-1)
        data = self._estimator_input(data, valid)
        data.set(path("next", estimator.tensor_keys.value), next_value)
        return estimator.value_estimate(data).squeeze(-1)

    def _entropy_target(self, dist: MaskedCategorical) -> Tensor:
        if not self._targets_legal_actions or dist.num_samples == 1:
            return self.target_entropy
        legal = dist._only_legal(torch.ones_like(dist.probs)).sum(-1)
        # Scaling the buffer, which holds weight * log(all actions), keeps checkpoints TorchRL's.
        return self.target_entropy * (legal.log() / math.log(dist.num_samples))


def _soft_cost(dist: MaskedCategorical, q: Tensor, alpha: Tensor) -> Tensor:
    """`Σ π·(α·log π − min Q)` over the legal actions, which is minus the state's soft value."""
    if dist._actions is not None:
        q = q.gather(-1, dist._actions.expand(len(q), *dist.param_shape))
    return (dist.probs * (alpha * dist._finite_log_probs() - dist._only_legal(q).amin(0))).sum(-1)
