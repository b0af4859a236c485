"""Recurrent modules that cost what their steps do, and keep a state for each agent."""

from __future__ import annotations

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from tensordict.utils import NestedKey
from torch import Size, Tensor, nn
from torchrl import modules
from torchrl.data import Composite, Unbounded
from torchrl.envs import TensorDictPrimer

from .._public import public
from ..functional._mask import Mask, as_bool
from ..functional._recurrence import States, run_one_step, run_sequences
from ..masking._entries import path, require
from ..masking._reading import not_absent
from ..masking._validity import pad_right


class Recurrent(TensorDictModuleBase):
    """Comes before TorchRL's module in the bases. A subclass names its `_layer`."""

    recurrent_backend = "pad"  # before 0.13, TorchRL has no other

    @property
    def _layer(self) -> nn.RNNBase:
        raise NotImplementedError

    @property
    def _state_keys(self) -> list[NestedKey]:
        return self.in_keys[1:-1]

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write the output and the next states: of one step, or in recurrent mode along time."""
        x = self._input(tensordict)
        rows, time_dim = x.shape[:-1], tensordict.batch_dims - 1
        states, starts = self._states(tensordict, x), _starts(tensordict, rows)
        if self.recurrent_mode and self._uses_other_backend():
            written = self._run_backend(x, states, starts, time_dim)
        else:
            written = self._run(x, states, starts, time_dim)
        for key, value in zip(self.out_keys_source, written, strict=True):
            tensordict.set(key, value)
        return tensordict

    def make_tensordict_primer(self) -> TensorDictPrimer:
        """The transform that adds the states to an environment, for each agent if it has any."""
        primers = super().make_tensordict_primer().primers
        return _StatePrimer(primers, [*self.in_keys, self.out_keys[0]], self._layer.input_size)

    def _run(self, x: Tensor, states: States, starts: Tensor, time_dim: int) -> list[Tensor]:
        rows = starts.shape
        x = x.reshape(-1, x.shape[-1])
        states = [state.reshape(-1, *state.shape[-2:]) for state in states]
        if self.recurrent_mode and starts.numel():
            y, states = run_sequences(self._layer, x, states, starts, time_dim)
        else:
            going_on = Mask(~starts.reshape(-1, 1, 1))
            y, states = run_one_step(self._layer, x, [going_on.clear(state) for state in states])
        return [out.reshape(rows + out.shape[1:]) for out in (y, *states)]

    def _uses_other_backend(self) -> bool:
        if self.recurrent_backend == "auto":
            return torch.compiler.is_compiling()
        return self.recurrent_backend != "pad"

    def _run_backend(
        self, x: Tensor, states: States, starts: Tensor, time_dim: int
    ) -> list[Tensor]:
        """TorchRL's code, to which each agent is one more row of the batch."""
        entries = dict(zip(self.in_keys, [x, *states, starts.unsqueeze(-1)], strict=True))
        last = starts.ndim - 1
        out = super().forward(TensorDict(entries, starts.shape).transpose(time_dim, last))
        return [out.get(key).transpose(time_dim, last) for key in self.out_keys_source]

    def _input(self, data: TensorDictBase) -> Tensor:
        key, size = self.in_keys[0], self._layer.input_size
        x = require(data, key, "input", "The recurrent module reads it.")
        if x.shape[data.batch_dims :][-1:] != (size,):
            raise ValueError(
                f"The input {key!r} has shape {tuple(x.shape)}, but needs the batch size, "
                f"{tuple(data.batch_size)}, then any agents, and last its {size} features."
            )
        if self.recurrent_mode and not data.batch_dims:
            raise ValueError(
                "In recurrent mode, time is the last batch dimension, found batch size []. Set the "
                "tensordict's `batch_size`, or take one step under set_recurrent_mode(False)."
            )
        return x

    def _states(self, data: TensorDictBase, x: Tensor) -> States:
        """The stored ones, or zeros if there are none."""
        layer, keys = self._layer, self._state_keys
        count = layer.num_layers * (2 if layer.bidirectional else 1)
        sizes = (layer.proj_size or layer.hidden_size, layer.hidden_size)[: len(keys)]
        shapes = [(*x.shape[:-1], count, size) for size in sizes]
        if all(data.get(key, None) is None for key in keys):
            return [x.new_zeros(()).expand(shape) for shape in shapes]
        states = [require(data, key, "state", "Store both states, or neither.") for key in keys]
        for key, state, shape in zip(keys, states, shapes, strict=True):
            if state.shape != shape:
                raise ValueError(
                    f"The state {key!r} has shape {tuple(state.shape)}, but needs {shape}: the "
                    "input's, with the layers and their size in place of the features. For a team, "
                    "keep it in the agents' group, and add it with make_tensordict_primer()."
                )
        return states


@public
class GRUModule(Recurrent, modules.GRUModule):
    """TorchRL's `GRUModule`, at the cost of its steps however the sequences lie, and for teams.

    The input is `[*batch, *agents, features]`, and the state `[*batch, *agents, layers, hidden]`.
    `"is_init"` has an entry for each step, or for each step and agent. In recurrent mode, time is
    the last batch dimension, and a call waits for the device once.

    It takes TorchRL's arguments. A `recurrent_backend` of `"scan"` or `"triton"` is TorchRL's own.
    """

    @property
    def _layer(self) -> nn.RNNBase:
        return self.gru


@public
class LSTMModule(Recurrent, modules.LSTMModule):
    """TorchRL's `LSTMModule`, with the cost and the shapes of our `GRUModule`."""

    @property
    def _layer(self) -> nn.RNNBase:
        return self.lstm


def _starts(data: TensorDictBase, rows: Size) -> Tensor:
    """`"is_init"`, with an entry for each of the input's rows."""
    remedy = "Add TorchRL's InitTracker to an environment that has a 'done' at its root."
    is_init = require(data, "is_init", "is_init", remedy)
    starts = as_bool(is_init, "is_init")
    if starts.ndim > len(rows) + 1 and starts.shape[-1] == 1:
        starts = starts.flatten(len(rows)).all(-1)  # what agents share restarts when they all do
    elif starts.ndim > data.batch_dims:
        starts = starts.squeeze(-1)
    if starts.shape != rows[: starts.ndim]:
        raise ValueError(
            f"The entry 'is_init' has shape {tuple(is_init.shape)}, but needs one value for each "
            f"step, {(*data.batch_size, 1)}, or for each row of the input, {(*rows, 1)}."
        )
    return pad_right(starts, len(rows)).expand(rows)


class _StatePrimer(TensorDictPrimer):
    """Learns from its environment which dimensions the module's input has before its features."""

    def __init__(self, primers: Composite, keys: list[NestedKey], features: int) -> None:
        # The team's reset, as "is_init" is. TorchRL cannot choose if the agents have their own too.
        super().__init__(primers, expand_specs=True, reset_key="_reset")
        self._states, self._keys, self._features = primers, keys, features
        self._knows_rows = False

    def _reset(self, now: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        if not self._knows_rows:  # an environment works out its specs only when they are read
            self.transform_observation_spec(self.parent.observation_spec.clone())
        return super()._reset(now, reset)

    def _step(self, now: TensorDictBase, later: TensorDictBase) -> TensorDictBase:
        """Along time, a single agent that restarts takes up its stored state, which must be 0."""
        later = super()._step(now, later)
        has_own_starts = "is_init" in later and later.get("is_init").numel() > later.numel()
        for key in self._states.keys(True, True):
            state, keep = later.get(key), not_absent(now, path(key)[:-1])
            if keep is not None:  # it may come back, or have yet to join
                later.set(key, state := Mask(pad_right(keep, state.ndim)).clear(state))
            if has_own_starts:
                starts = pad_right(_starts(later, state.shape[:-2]), state.ndim)
                later.set(key, Mask(~starts).clear(state))
        return later

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        # The argument may be the spec of the environment's state, which has no observations.
        observed = observation_spec if self.parent is None else self.parent.observation_spec
        self.primers, rows = observed.empty(), self._rows(observed)
        for key, spec in self._states.items(True, True):
            for group in (path(key)[:depth] for depth in range(1, len(path(key)))):
                if group not in self.primers.keys(True):  # a collector stacks groups by their shape
                    self.primers[group] = observed.get(group, observed).empty()
            self.primers[key] = Unbounded(rows + spec.shape, observed.device, spec.dtype)
        self._knows_rows = True
        return super().transform_observation_spec(observation_spec)

    def _rows(self, observed: Composite) -> Size:
        """The input's own, if it is observed. Or else those of a group that holds an entry."""
        x = observed.get(self._keys[0], None)
        if x is not None and x.shape[-1:] == (self._features,):
            return x.shape[:-1]
        groups = [observed.get(key[:-1], observed) for key in map(path, self._keys) if key[:-1]]
        return max((group.shape for group in [observed, *groups]), key=len)
