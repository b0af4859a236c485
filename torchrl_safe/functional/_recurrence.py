"""Running a recurrent layer over sequences of unlike lengths, without padding."""

from __future__ import annotations

from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

States = list[Tensor]  # a GRU has one, and an LSTM two


class _Packing(NamedTuple):
    """Flat indices of the steps, by their place in their sequence, longest sequence first."""

    steps: Tensor
    firsts: Tensor
    lasts: Tensor
    batch_sizes: Tensor  # how many sequences reach each place


def run_one_step(layer: nn.RNNBase, x: Tensor, states: States) -> tuple[Tensor, States]:
    """From `[rows, features]` and `[rows, layers, size]` states, the outputs and next states."""
    y, states = _call(layer, x.unsqueeze(1), states)
    return y.squeeze(1), states


@torch.compiler.disable  # the shapes follow the data
def run_sequences(
    layer: nn.RNNBase, x: Tensor, states: States, starts: Tensor, time_dim: int
) -> tuple[Tensor, States]:
    """`run_one_step` along time. It waits for the device once.

    The rows are the entries of `starts`, which marks where a sequence takes up its stored state.
    A next state is that of a sequence's last step, and 0 at the others.
    """
    packing = _pack(starts.cpu(), time_dim)
    steps, firsts, lasts = (index.to(x.device, non_blocking=True) for index in packing[:3])
    run = _run_packed if _takes_packed(layer, x) else _run_in_blocks
    first = [state.index_select(0, firsts) for state in states]
    y, last = run(layer, x.index_select(0, steps), first, packing.batch_sizes)
    return _placed(y, steps, len(x)), [_placed(state, lasts, len(x)) for state in last]


def _pack(starts: Tensor, time_dim: int) -> _Packing:
    count = torch.arange(starts.numel(), device="cpu")
    in_time = count.view(starts.shape).movedim(time_dim, -1).flatten()
    opens = starts.movedim(time_dim, -1).flatten() | (count % starts.shape[time_dim] == 0)
    begins = count[opens]
    lengths, order = begins.diff(append=count[-1:] + 1).sort(descending=True, stable=True)
    begins = begins[order]
    batch_sizes = lengths.bincount()[1:].flip(0).cumsum(0).flip(0)
    place = torch.repeat_interleave(batch_sizes)
    sequence = count - (batch_sizes.cumsum(0) - batch_sizes)[place]
    steps = in_time[begins[sequence] + place]
    return _Packing(steps, in_time[begins], in_time[begins + lengths - 1], batch_sizes)


def _takes_packed(layer: nn.RNNBase, x: Tensor) -> bool:
    """A GPU runs a `PackedSequence` in one call. On the CPU, its backward pass is quadratic."""
    return layer.bidirectional or (not x.is_cpu and isinstance(layer, (nn.GRU, nn.LSTM)))


def _run_packed(
    layer: nn.RNNBase, x: Tensor, states: States, batch_sizes: Tensor
) -> tuple[Tensor, States]:
    y, states = _call(layer, PackedSequence(x, batch_sizes), states)
    return y.data, states


def _run_in_blocks(
    layer: nn.RNNBase, x: Tensor, states: States, batch_sizes: Tensor
) -> tuple[Tensor, States]:
    """Until the next sequence ends, the packed steps are a full `[time, sequences]` block."""
    shapes = [(len(list(same)), size) for size, same in groupby(batch_sizes.tolist())]
    blocks = x.split([time * size for time, size in shapes])
    outputs, ended = [], []
    for block, (time, size) in zip(blocks, shapes, strict=True):
        ended.append([state[size:] for state in states])
        states = [state[:size] for state in states]
        y, states = _call(layer, block.unflatten(0, (time, size)).transpose(0, 1), states)
        outputs.append(y.transpose(0, 1).flatten(0, 1))
    lasts = [torch.cat(parts) for parts in zip(states, *reversed(ended), strict=True)]
    return torch.cat(outputs), lasts


def _call(layer: nn.RNNBase, x: Any, states: States) -> tuple[Any, States]:
    """PyTorch has the layers before the rows, and a GRU's state bare."""
    hidden = tuple(state.transpose(0, 1).contiguous() for state in states)
    is_bare = len(hidden) == 1
    y, hidden = layer(x, hidden[0] if is_bare else hidden)
    return y, [state.transpose(0, 1) for state in ([hidden] if is_bare else hidden)]


def _placed(x: Tensor, index: Tensor, rows: int) -> Tensor:
    return x.new_zeros(rows, *x.shape[1:]).index_copy_(0, index, x)
