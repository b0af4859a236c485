"""V-trace, which corrects for the policy that collected the steps."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.objectives import value as stock

from ...data._keys import listed, require
from ...data._recurrence import are_recurrent
from ...data._teams import shared
from ...data._validity import Validity
from ...functional._mask import widen
from ...functional._off_policy import vtrace
from .._shared.policy import Policy, action_mask_keys, distribution
from .._shared.signatures import drop_in
from ._masked_estimator import MaskedEstimator


@drop_in
class VTrace(MaskedEstimator, stock.VTrace):
    """TorchRL's `VTrace` (Espeholt et al. 2018), masked as `GAE` is.

    The importance ratio is that of the stored action, as in the paper, where TorchRL takes an
    action that the actor chooses anew. It has no gradient, and is 1 where no action is legal.

    It takes TorchRL's arguments, and `loss_mask_key`, `fill`, `group`, `agent_keys` and
    `cooperative` as `GAE` does.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not hasattr(self.actor_network, "get_dist"):
            raise TypeError(
                "`actor_network` must be a probabilistic actor, which scores the stored actions; "
                f"found {type(self.actor_network).__name__}."
            )

    @property
    def deactivate_vmap(self) -> bool:
        """`vmap` cannot run a recurrent network, and TorchRL's class has no argument to stop it."""
        return vars(self).get("deactivate_vmap") or are_recurrent([self.value_network])

    @deactivate_vmap.setter
    def deactivate_vmap(self, value: bool) -> None:
        self.__dict__["deactivate_vmap"] = value

    def _data_keys(self) -> list[NestedKey]:
        actor, log_probs = self.actor_network, listed(self.tensor_keys.sample_log_prob)
        keys = [*super()._data_keys(), *log_probs, *actor.in_keys, *actor.dist_sample_keys]
        return list(dict.fromkeys(keys))

    def _advantage(
        self,
        data: TensorDictBase,
        valid: Validity,
        value: Tensor,
        next_value: Tensor,
        time_dim: int | None,
    ) -> tuple[Tensor, Tensor]:
        steps = self._steps(data, valid, next_value, time_dim, value)
        reward, next_value, _, gamma, time_dim, _ = steps
        ratio = self._ratio(data, valid, value.ndim - 1).unsqueeze(-1)
        rho, c = (ratio.clamp_max(self._coefficient(x, ratio)) for x in ("rho_thresh", "c_thresh"))
        advantage, target = vtrace(
            reward,
            shared(widen(value), valid, data),
            next_value,
            steps.ends(),
            gamma,
            rho,
            c,
            time_dim,
        )
        if self.average_adv:
            advantage = self._standardize(advantage, data, valid, 1e-5)
        return advantage, target

    @torch.no_grad()
    def _ratio(self, data: TensorDictBase, valid: Validity, ndim: int) -> Tensor:
        """`π(a | s) / μ(a | s)`, with `ndim` dimensions."""
        actor, keys = self.actor_network, listed(self.tensor_keys.sample_log_prob)
        inputs, actions = valid.inputs(data, actor), actor.dist_sample_keys
        dist = distribution(actor, None, inputs, action_mask_keys(actor), (actions, valid))
        policy = Policy(dist, actions, valid, ndim)
        for key in keys:
            stored = require(data, key, "sample_log_prob")
        for key, head in policy.heads.items():
            head.check_in_range(require(data, key, "action"))
        if not policy.is_composite and stored.shape[ndim:] not in (
            (),
            (1,),
            dist.batch_shape[ndim:],
        ):
            raise ValueError(
                f"`sample_log_prob` has shape {tuple(stored.shape)}, but must have one entry "
                f"for each action taken, {tuple(dist.batch_shape)}. Store it as the actor wrote it."
            )
        return (widen(policy.log_prob(data)) - widen(policy.stored_log_prob(data, keys))).exp()
