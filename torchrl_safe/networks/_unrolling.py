"""Next states from a recurrent network's own run, as PyMARL takes them.

The pass over the next states lacks each sequence's first observation. So it starts from the state
that is stored under "next", or else from the one that the network makes of that observation.
"""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from ..masking._entries import Key, path
from ..masking._inputs import Network, inputs
from ..masking._memory import state_keys
from ..masking._reading import STEPS, Reading
from ..masking._validity import any_within
from ._calling import Params, holding


def missing_states(batch: Reading, network: Network) -> list[Key]:
    """The states of `network` that the batch has not stored under "next"."""
    if batch.data.get("is_init", None) is None:
        return []
    return [key for key in state_keys([network]) if batch.data.get(("next", *key), None) is None]


def unrolled(
    later: TensorDictBase, batch: Reading, network: Network, params: Params, always: bool = False
) -> TensorDictBase:
    """`later`, or a copy with the states that `network` reaches in each sequence's first step.

    That waits for the device.

    Args:
        later: The next states, as `next_inputs` gives them.
        batch: The transitions.
        network: What will run on the result.
        params: Those with which it will run.
        always: Whether to replace the stored states too, and not only add the missing ones.
    """
    keys = state_keys([network]) if always else missing_states(batch, network)
    if not keys:
        return later
    if batch.lengths is not None:
        raise ValueError(
            f"The next states {keys} can only be unrolled from transitions of one step, found "
            f"{STEPS!r}. Keep them in the buffer, and leave `unroll_targets` out; or leave "
            "MultiStep out, as TD(lambda) also looks further ahead."
        )
    if dropped := [key for key in keys if ("next", *key) not in map(path, network.out_keys)]:
        raise ValueError(
            f"Unrolling the targets needs the states {dropped} under 'next', which the network "
            "drops. Add them to the outputs that it selects."
        )
    now = inputs(batch, network).select(*network.in_keys, strict=False)
    starts = any_within(later.get("is_init"), now.batch_dims).clone()
    starts[..., :1] = True
    places = starts.nonzero(as_tuple=True)
    with torch.no_grad(), holding(network, params):
        first = network(now[places].rename(None).unsqueeze(-1))
    later = later.copy()
    for key in keys:
        state = first.get(("next", *key)).squeeze(1)
        state = state.new_zeros(starts.shape + state.shape[1:]).index_put_(places, state)
        is_own = batch.taking_over is not None and state.ndim > batch.taking_over.ndim + 1
        later.set(key, batch.valid.clear(state) if is_own else state)  # who takes over starts at 0
    return later
