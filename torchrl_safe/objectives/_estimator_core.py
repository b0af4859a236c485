"""What every value estimator shares: values and steps in which nothing masked is left."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import dispatch, set_skip_existing
from torch import Tensor
from torchrl.objectives import value as stock
from torchrl.objectives.utils import hold_out_net

from ..functional._mask import Dims, GroupedMask, Mask
from . import _compat
from ._module import MaskedModule
from ._validity import Validity, leaves, pad_right, path, previous, require

_common_in_keys = stock.ValueEstimatorBase.in_keys.fget


class Steps(NamedTuple):
    """Transitions that are safe to run a recursion over."""

    gamma: Tensor
    reward: Tensor
    next_value: Tensor
    done: Tensor
    terminated: Tensor
    time_dim: int


class MaskedEstimator(MaskedModule):
    """Evaluates and clears the steps. Subclasses pass them to TorchRL's recursions."""

    @dispatch
    def forward(
        self,
        tensordict: TensorDictBase,
        *,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
        time_dim: int | None = None,
    ) -> TensorDictBase:
        """Write the advantage and the value target, both 0 where masked."""
        with torch.set_grad_enabled(self.differentiable):
            value, next_value, valid = self._evaluate(tensordict, params, target_params, time_dim)
            advantage, target = self._advantage(tensordict, valid, value, next_value, time_dim)
            tensordict.set(self.tensor_keys.advantage, valid.clear(advantage))
            return tensordict.set(self.tensor_keys.value_target, valid.clear(target))

    def _advantage(
        self,
        data: TensorDictBase,
        valid: Validity,
        value: Tensor,
        next_value: Tensor,
        time_dim: int | None,
    ) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _evaluate(
        self, data: TensorDictBase, params: Any, target_params: Any, time_dim: int | None
    ) -> tuple[Tensor, Tensor, Validity]:
        if data.batch_dims < 1:
            raise ValueError("`tensordict` needs a time dimension, found batch size [].")
        _compat.check_recurrent_inputs(self, data, time_dim)
        key, next_key = self.tensor_keys.value, path("next", self.tensor_keys.value)
        if self.value_network is None:
            valid = self._validity(data)
            value, next_value = require(data, key, "value"), require(data, next_key, "value")
            return valid.clear(value), next_value, valid

        # A shifted call writes "shifted_valid", so one that is there already is stale.
        valid = self._validity(data.exclude("shifted_valid") if self.shifted else data)
        inputs = self._network_inputs(data, valid, self._get_time_dim(time_dim, data))
        value, next_value, fitted = self._call_network(inputs, params, target_params)
        if fitted is not None:
            valid = valid.within(fitted)
            data.set("shifted_valid", fitted)
        value, next_value = valid.clear(value), valid.clear(next_value)
        data.set(key, value).set(next_key, next_value)
        return value, next_value, valid

    def _torchrl_in_keys(self) -> list[Any]:
        return [*_common_in_keys(self), *_compat.own_mask_keys(self)]

    def _validity(self, data: TensorDictBase) -> Validity:
        valid = super()._validity(data)
        for key in _compat.own_mask_keys(self):
            require(data, key, "valid")
            valid = valid.within_entry(data, key)
        return valid

    def _network_inputs(
        self, data: TensorDictBase, valid: Validity, time_dim: int
    ) -> TensorDictBase:
        keys = self.value_network.in_keys
        inputs = self._cleared(data, valid, [*keys, *[path("next", key) for key in keys]])
        value_key = self.tensor_keys.value
        if value_key not in keys and data.get(path("next", value_key), None) is None:
            inputs = inputs.exclude(value_key)  # or TorchRL cannot stack the two time steps
        if not self.shifted or valid.keep is None:
            return inputs
        # A shifted call takes a step's next value from the slot after it. Where that slot is
        # padding, lend it the step's own next input; being done then costs no further slot.
        for key, leaf in leaves(inputs, keys):
            keep = valid.over_input(inputs, key, leaf).keep
            assert keep is not None
            lent = previous(inputs.get(("next", *key), leaf), time_dim)
            inputs.set(key, torch.where(previous(keep, time_dim) & ~keep, lent, leaf))
        for done_key in {path("next", self.tensor_keys.done), ("next", "done")}:
            if (done := inputs.get(done_key, None)) is not None:
                inputs.set(done_key, done & ~valid.cut_episodes(torch.zeros_like(done), time_dim))
        return inputs

    def _cleared(self, data: TensorDictBase, valid: Validity, keys: list[Any]) -> TensorDictBase:
        """Also zero a terminal state's NaN. Its finite entries stay, since its value is written."""
        inputs = valid.clear_inputs(data, keys, self.value_network)
        continuing = valid.continuing(data, self.tensor_keys)
        for key, leaf in leaves(inputs, keys):
            if key[0] == "next" and leaf.is_floating_point():
                mask = continuing.over_input(data, key, leaf)
                inputs.set(key, mask.clear(leaf, leaf.nan_to_num(0, 0, 0)))
        return inputs

    def _call_network(
        self, inputs: TensorDictBase, params: Any, target_params: Any
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if params is not None:
            params = params.detach()
            if target_params is None and not self.shifted:
                target_params = params
        held = params is None and target_params is None
        skips = self.skip_existing is not None
        with (
            hold_out_net(self.value_network) if held else contextlib.nullcontext(),
            set_skip_existing(self.skip_existing) if skips else contextlib.nullcontext(),
        ):
            return _compat.call_value_network(self, inputs, params, target_params)

    @staticmethod
    def _sanitize_next_obs_nan(data: TensorDictBase, in_keys: Any) -> TensorDictBase:
        """Where TorchRL would replace a NaN that counts, leave it to show."""
        return data

    def _steps(
        self, data: TensorDictBase, valid: Validity, next_value: Tensor, time_dim: int | None
    ) -> Steps:
        keys = self.tensor_keys
        reward = require(data, path("next", keys.reward), "reward")
        done = require(data, path("next", keys.done), "done")
        terminated = data.get(path("next", keys.terminated), done)
        gamma = self.gamma.to(reward.device)
        if (skipped := data.get(keys.steps_to_next_obs, None)) is not None:
            gamma = gamma ** valid.clear(self._per_agent(skipped.view_as(reward), next_value))
        reward, done, terminated = [
            self._per_agent(signal, next_value) for signal in (reward, done, terminated)
        ]
        if not reward.shape == done.shape == terminated.shape == next_value.shape:
            raise ValueError(
                f"`reward`, `done` and `terminated` must have the shape of the values, "
                f"{tuple(next_value.shape)}; found {tuple(reward.shape)}, {tuple(done.shape)} "
                f"and {tuple(terminated.shape)}."
            )
        time_dim = self._get_time_dim(time_dim, data)
        next_value = Mask(~terminated).clear(valid.clear(next_value))
        done = valid.cut_episodes(done, time_dim)
        return Steps(gamma, valid.clear(reward), next_value, done, terminated, time_dim)

    def _per_agent(self, signal: Tensor, value: Tensor) -> Tensor:
        return signal

    def _standardize(
        self, x: Tensor, data: TensorDictBase, valid: Validity, eps: float, dims: Dims = None
    ) -> Tensor:
        mask = valid.over(x)
        if getattr(self, "group_key", None) is None:
            return mask.normalize(x, dims, eps)
        ids = valid.clear(pad_right(self._group_ids(data), x.ndim).expand_as(x))
        if isinstance(dims, list):  # each slice along the other dimensions has its own groups
            kept = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
            slices = torch.arange(torch.Size(kept).numel(), device=x.device).view(kept)
            ids = ids * slices.numel() + slices
        return GroupedMask(mask, ids).normalize(x, None, eps)
