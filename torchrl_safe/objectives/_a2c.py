"""Advantage actor-critic (Mnih et al. 2016)."""

from __future__ import annotations

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, dispatch
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl import objectives

from ..functional._mask import widen
from ..masking._entries import listed, path
from ..masking._inputs import inputs
from ..masking._signatures import drop_in
from ..masking._validity import pad_right
from ..networks._policy import Policy
from ._actor_critic import ActorCritic, check_advantage


@drop_in
class A2CLoss(ActorCritic, objectives.A2CLoss):
    """TorchRL's `A2CLoss`, masked as `PPOLoss` is, and with the same four further arguments."""

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The losses and metrics of TorchRL's class, over the positions that count."""
        batch, keys = self._with_advantage(tensordict), self.tensor_keys
        data, valid = batch.data, batch.valid
        now, advantage = inputs(batch, self.actor_network), data.get(keys.advantage)
        dist = self._distribution(now, self.actor_network_params, valid)
        # Several heads are summed down to the advantage's shape, as in PPO.
        rows = advantage.shape[:-1] if isinstance(dist, CompositeDistribution) else dist.batch_shape
        policy = Policy(dist, keys.action, valid, len(rows))
        acting, log_prob = policy.acting, widen(policy.log_prob(data))

        check_advantage(advantage, log_prob, data.batch_dims)
        advantage = pad_right(acting.clear(advantage), log_prob.ndim + 1)
        if self.advantage_norm is not None:
            advantage = advantage / self.advantage_norm.scale()
        out = {"loss_objective": self._reduced(-log_prob.unsqueeze(-1) * advantage, acting)}
        if self.entropy_bonus:
            entropy = policy.entropy(data, self.samples_mc_entropy)[0].unsqueeze(-1)
            out["entropy"] = acting.mean(entropy.detach())
            out["loss_entropy"] = self._reduced(-self.entropy_coeff * entropy, acting)
        if self.critic_coeff is not None:
            loss, clip_fraction = self.loss_critic(data)
            out["loss_critic"] = self._reduced(loss, valid)
            if clip_fraction is not None:
                out["value_clip_fraction"] = clip_fraction
        return TensorDict(out, [])

    def loss_critic(self, tensordict: TensorDictBase) -> tuple[Tensor, Tensor | None]:
        """The critic's loss at each position, and its clip fraction."""
        batch = self._reading(tensordict)
        loss, clip_fraction, *_ = self._fit_critic(inputs(batch, self.critic_network), batch.valid)
        loss = loss if self.critic_coeff is None else self.critic_coeff * loss
        return batch.valid.clear(loss), clip_fraction

    def _data_keys(self) -> list[NestedKey]:
        """TorchRL's own list fails on a policy with several actions."""
        keys, actor = self.tensor_keys, self.actor_network.in_keys
        later = [path("next", key) for key in (keys.reward, keys.done, keys.terminated, *actor)]
        actions = listed(keys.action)
        return list(dict.fromkeys([*actions, *later, *actor, *self.critic_network.in_keys]))
