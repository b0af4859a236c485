"""V-trace, which corrects for the policy that collected the steps."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.objectives import value as stock

from ..functional._mask import widen
from ..functional._off_policy import vtrace
from ..masking._entries import Key, listed, path, require
from ..masking._inputs import inputs
from ..masking._reading import Reading
from ..masking._signatures import drop_in
from ..networks._calling import action_mask_keys, distribution
from ..networks._policy import Policy
from ._estimator import Estimator


@drop_in
class VTrace(Estimator, stock.VTrace):
    """TorchRL's `VTrace` (Espeholt et al. 2018), masked as `GAE` is.

    The importance ratio is that of the stored action, as in the paper, where TorchRL takes an
    action that the actor chooses anew. It has no gradient, and is 1 where no action is legal.

    It takes TorchRL's arguments, and `loss_mask_key`, `fill`, `group`, `agent_keys` and
    `cooperative` as `GAE` does.
    """

    def _check_settings(self) -> None:
        super()._check_settings()
        if not hasattr(self.actor_network, "get_dist"):
            raise TypeError(
                "`actor_network` must be a probabilistic actor, which scores the stored actions; "
                f"found {type(self.actor_network).__name__}."
            )

    def _mask_groups(self, data: TensorDictBase) -> list[Key]:
        actions = [path(key) for key in self.actor_network.dist_sample_keys]
        groups = [key[:1] for key in actions if key[1:]]
        return list(dict.fromkeys([*super()._mask_groups(data), *groups]))

    def _data_keys(self) -> list[NestedKey]:
        actor, log_probs = self.actor_network, listed(self.tensor_keys.sample_log_prob)
        keys = [*super()._data_keys(), *log_probs, *actor.in_keys, *actor.dist_sample_keys]
        return list(dict.fromkeys(keys))

    def _advantage(
        self, batch: Reading, value: Tensor, next_value: Tensor
    ) -> tuple[Tensor, Tensor]:
        steps = self._steps(batch, next_value, value)
        reward, next_value, gamma, *_ = steps
        ratio = self._ratio(batch, value.ndim - 1).unsqueeze(-1)
        rho, c = (ratio.clamp_max(self._coefficient(x, ratio)) for x in ("rho_thresh", "c_thresh"))
        value, ends = steps.of_the_team(widen(value)), steps.ends()
        advantage, target = vtrace(reward, value, next_value, ends, gamma, rho, c, batch.time_dim)
        if self.average_adv:
            advantage = self._standardize(advantage, batch, 1e-5)
        return advantage, target

    @torch.no_grad()
    def _ratio(self, batch: Reading, ndim: int) -> Tensor:
        """`π(a | s) / μ(a | s)`, with `ndim` dimensions."""
        actor, keys = self.actor_network, listed(self.tensor_keys.sample_log_prob)
        data, valid, actions = batch.data, batch.valid, actor.dist_sample_keys
        now, masks = inputs(batch, actor), action_mask_keys(actor)
        dist = distribution(actor, None, now, masks, (actions, valid))
        policy = Policy(dist, actions, valid, ndim)
        for key in keys:
            stored = require(data, key, "sample_log_prob")
        for key, head in policy.heads.items():
            head.check_in_range(require(data, key, "action"))
        own_shapes = ((), (1,), dist.batch_shape[ndim:])
        if not policy.is_composite and stored.shape[ndim:] not in own_shapes:
            raise ValueError(
                f"`sample_log_prob` has shape {tuple(stored.shape)}, but must have one entry "
                f"for each action taken, {tuple(dist.batch_shape)}. Store it as the actor wrote it."
            )
        return (widen(policy.log_prob(data)) - widen(policy.stored_log_prob(data, keys))).exp()
