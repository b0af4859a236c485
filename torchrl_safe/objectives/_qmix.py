"""Q-learning for a team: QMIX (Rashid et al. 2018) or VDN (Sunehag et al. 2018)."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, dispatch
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.objectives import multiagent

from ..data._alignment import fit, pad_right
from ..data._keys import path, require
from ..data._recurrence import stored_next
from ..data._time import AUTO_MASKS
from ..data._validity import Validity
from ..functional._mask import as_bool
from ._shared.parameters import holding
from ._shared.perceptrons import is_altered
from ._shared.q_function import QFunction
from ._shared.q_learning import QLearning
from ._shared.signatures import drop_in
from ._shared.unrolling import next_states


@drop_in
class QMixerLoss(QLearning, multiagent.QMixerLoss):
    """TorchRL's `QMixerLoss`, over the legal actions and the agents that count.

    An agent that is masked, or has no legal action, gives the mixer 0, and the team's step counts
    as long as one agent does. In the next state an agent is also masked if `"next"` holds the
    agents' mask and says so, unless that mask removes the whole team at an episode's end.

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
        if self.unroll_targets and next_states(self.mixer_network):
            raise ValueError(
                "`unroll_targets=True` unrolls the agents' network alone, but `mixer_network` is "
                "recurrent too. Leave the option out, and store the states."
            )
        self.double_dqn = double_dqn

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The loss of TorchRL's class. Writes the priorities, 0 where masked."""
        valid, evaluate = self._validity(tensordict), self._q_function(self._mixer_reads_more())
        valid.team = None  # the mixer's value is the team's, whatever `cooperative` says
        current = valid.inputs(tensordict, self.local_value_network, self.mixer_network)
        q = evaluate(current, self.local_value_network_params, valid, is_trained=True)

        each = q.of(require(tensordict, self.tensor_keys.action, "action"))
        seen = self.local_value_network.in_keys  # which `evaluate` has made finite
        q.acting.make_finite(current, [x for x in self.mixer_network.in_keys if x not in seen])
        chosen = self._mix(current, each, q.acting, self.mixer_network_params)
        survivors = self._survivors(tensordict, valid, each.shape)
        next_value = self._next_value(evaluate, current, survivors)
        return self._td_loss(tensordict, chosen, next_value, q.acting)

    def _data_keys(self) -> list[NestedKey]:
        later = [path("next", key) for key in self._named_mask_keys() if key not in AUTO_MASKS]
        return [*super()._data_keys(), *later]

    def _mixer_reads_more(self) -> bool:
        """Whether it may read more of what the agents' network writes than the chosen values."""
        mixer = self.mixer_network
        if type(mixer) is not TensorDictModule or is_altered(mixer):
            return True
        written = self.local_value_network.out_keys
        return any(key in written and key != self.tensor_keys.local_value for key in mixer.in_keys)

    def _survivors(self, data: TensorDictBase, valid: Validity, agents: torch.Size) -> Validity:
        """The agents that count in the next state too, by the masks that "next" holds."""
        later = data.get("next")
        for key in self._named_mask_keys():
            mask = later.get(key, None)
            if mask is not None and mask.shape[: len(agents)] == agents:
                staying = as_bool(valid.clear(mask)).reshape(agents)
                # PettingZoo removes every agent at a truncation, which must still bootstrap.
                done_key = path("next", self.tensor_keys.done)
                done = valid.as_flag(require(data, done_key, "done"), done_key)
                done = pad_right(fit(done, agents), len(agents))
                valid = valid.within(staying | (done & ~staying.any(-1, keepdim=True)))
        return valid

    def _next_value(self, evaluate: QFunction, current: TensorDictBase, valid: Validity) -> Tensor:
        keys = self.tensor_keys
        later = valid.next_inputs(current, keys, self.local_value_network, self.mixer_network)
        online = None
        if self.double_dqn:
            online = evaluate(later.copy(), self.local_value_network_params.data, valid)
        q = evaluate(later, self.target_local_value_network_params, valid)
        each = q.best(keys.local_value) if online is None else q.of(online.best_action())
        return self._mix(later, each, q.acting, self.target_mixer_network_params)

    def _mix(self, inputs: TensorDictBase, each: Tensor, acting: Validity, params: Any) -> Tensor:
        """The team's value from `[..., agents]` values; 0 where no agent acts."""
        keys = self.tensor_keys
        inputs.set(keys.local_value, each.unsqueeze(-1))
        stored = stored_next(inputs, self.mixer_network)
        with holding(self.mixer_network, params):
            team = require(self.mixer_network(inputs), keys.global_value, "global_value")
        inputs.update(stored)
        return acting.clear(team.squeeze(-1))

    @property
    def _q_network(self) -> Any:
        return self.local_value_network
