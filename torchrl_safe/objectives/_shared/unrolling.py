"""Q-values of next states from a recurrent network's own run, as PyMARL takes them."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.modules import set_recurrent_mode

from ...data._alignment import any_within
from ...data._keys import Key, path
from ...data._recurrence import STEPS
from .parameters import holding
from .q_function import QFunction


class UnrolledQFunction(QFunction):
    """Its first call is on the current states. Each later one is on the next states.

    Those lack each sequence's first observation, so a later call takes that step first.
    """

    _current: TensorDictBase | None = None

    def _run(self, inputs: TensorDictBase, params: Any) -> tuple[TensorDictBase, bool]:
        if self._current is not None:
            inputs.update(self._after_first_steps(self._current, params))
        elif inputs.get(STEPS, None) is None:
            self._current = inputs.select(*self._network.in_keys, strict=False).copy()
        else:
            raise ValueError(
                f"`unroll_targets=True` needs transitions of one step, found {STEPS!r}. Leave "
                "MultiStep out; TD(lambda), through make_value_estimator, also looks further ahead."
            )
        return super()._run(inputs, params)

    @torch.no_grad()
    def _after_first_steps(self, current: TensorDictBase, params: Any) -> TensorDictBase:
        starts = any_within(current["is_init"] != 0, current.batch_dims)
        starts[..., 0] = True
        places = starts.nonzero(as_tuple=True)
        first = current[places]
        first["is_init"] = torch.zeros_like(first["is_init"])  # which would drop a stored state
        with set_recurrent_mode(False), holding(self._network, params):
            first = self._network(first)
        states = current.empty()
        for key in next_states(self._network):
            if key not in map(path, self._network.out_keys):
                raise ValueError(
                    f"`unroll_targets=True` needs the state {key}, which the network drops. Add it "
                    "to the outputs that it selects."
                )
            x = first[key]
            states[key[1:]] = x.new_zeros(starts.shape + x.shape[1:]).index_put_(places, x)
        return states


def next_states(network: Any) -> set[Key]:
    """What any module within it writes under "next"."""
    keys = (path(key) for part in network.modules() for key in getattr(part, "out_keys", ()))
    return {key for key in keys if key[0] == "next"}
