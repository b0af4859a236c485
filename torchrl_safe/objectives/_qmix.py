"""Q-learning for a team: QMIX (Rashid et al. 2018) or VDN (Sunehag et al. 2018)."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, dispatch
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.objectives import multiagent

from ..masking._entries import path, require
from ..masking._inputs import Network, inputs, make_finite, next_inputs
from ..masking._memory import is_recurrent, stored_next
from ..masking._reading import SHIFTED, VALID, Reading
from ..masking._signatures import drop_in
from ..masking._validity import Validity
from ..networks._calling import Params, holding
from ..networks._perceptrons import is_altered
from ..networks._q_function import QFunction
from ..networks._unrolling import missing_states
from ._q_learning import QLearning

_RECURRENT_MIXER = (
    "Only the agents' network can be unrolled, but `mixer_network` is recurrent too. Keep its "
    "states in the batch, under 'next' as well, and leave `unroll_targets` out."
)


@drop_in
class QMixerLoss(QLearning, multiagent.QMixerLoss):
    """TorchRL's `QMixerLoss`, over the legal actions and the agents that count.

    An agent that is masked, or has no legal action, gives the mixer 0, and the team's step counts
    as long as one agent does. In the next state an agent is also masked if `"next"` holds the
    agents' mask and says so, unless it was truncated.

    It takes TorchRL's arguments, the four that `PPOLoss` adds, and two more.

    Args:
        double_dqn: Let the trained network choose each agent's next action, and the target network
            value it (van Hasselt et al. 2016). It needs `delay_value=True`.
        unroll_targets: As in `DQNLoss`.
    """

    double_dqn = False

    def __init__(self, *args: Any, double_dqn: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if double_dqn and not self.delay_value:
            raise ValueError("`double_dqn=True` needs a target network. Pass delay_value=True.")
        if self.unroll_targets and is_recurrent([self.mixer_network]):
            raise ValueError(_RECURRENT_MIXER)
        self.double_dqn = double_dqn

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The loss of TorchRL's class. Writes the priorities, 0 where masked."""
        batch, evaluate = self._reading(tensordict), self._q_function(self._mixer_reads_more())
        batch.cooperative = True  # the mixer's value is the team's, whatever the option says
        now = inputs(batch, self.local_value_network, self.mixer_network)
        q = evaluate(now, self.local_value_network_params, batch.valid, is_trained=True)

        each = q.of(require(tensordict, self.tensor_keys.action, "action"))
        seen = self.local_value_network.in_keys  # which `evaluate` has made finite
        make_finite(now, q.acting, [key for key in self.mixer_network.in_keys if key not in seen])
        chosen = self._mix(now, each, q.acting, self.mixer_network_params)
        next_value = self._next_value(evaluate, batch, now)
        return self._td_loss(batch, chosen, next_value, q.acting)

    def _data_keys(self) -> list[NestedKey]:
        masks = [key for key in self._named_mask_keys() if path(key) not in (VALID, SHIFTED)]
        return [*super()._data_keys(), *[path("next", key) for key in masks]]

    def _mixer_reads_more(self) -> bool:
        """Whether it may read more of what the agents' network writes than the chosen values."""
        mixer = self.mixer_network
        if type(mixer) is not TensorDictModule or is_altered(mixer):
            return True
        written = self.local_value_network.out_keys
        return any(key in written and key != self.tensor_keys.local_value for key in mixer.in_keys)

    def _next_value(self, evaluate: QFunction, batch: Reading, now: TensorDictBase) -> Tensor:
        """The target mixer's value of the next state, `[*batch]`."""
        if missing_states(batch, self.mixer_network):
            raise ValueError(_RECURRENT_MIXER)
        later = next_inputs(batch, self.local_value_network, self.mixer_network, source=now)
        online = None
        if self.double_dqn:
            online = self._next_q(
                evaluate, batch, later.copy(), self.local_value_network_params.data
            )
        q = self._next_q(evaluate, batch, later, self.target_local_value_network_params)
        each = (
            q.best(self.tensor_keys.local_value) if online is None else q.of(online.best_action())
        )
        return self._mix(q.outputs, each, q.acting, self.target_mixer_network_params)

    def _mix(self, state: TensorDictBase, each: Tensor, acting: Validity, params: Params) -> Tensor:
        """The team's value from `[..., agents]` values; 0 where no agent acts."""
        keys = self.tensor_keys
        state.set(keys.local_value, each.unsqueeze(-1))
        stored = stored_next(state, self.mixer_network)
        with holding(self.mixer_network, params):
            team = require(self.mixer_network(state), keys.global_value, "global_value")
        state.update(stored)
        return acting.clear(team.squeeze(-1))

    @property
    def _q_network(self) -> Network:
        return self.local_value_network
