"""What every value estimator shares: values and steps in which nothing masked is left."""

from __future__ import annotations

import contextlib
import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import dispatch, set_skip_existing
from torch import Tensor
from torchrl.objectives import value as stock
from torchrl.objectives.utils import hold_out_net

from ... import _compat
from ...data._alignment import fit, pad_right, previous, with_ndim
from ...data._entries import leaves
from ...data._keys import path, require
from ...data._recurrence import under_vmap
from ...data._time import time_dim_of
from ...data._validity import Validity
from ...functional._groups import GroupedMask
from ...functional._mask import Dims, Mask, widen
from .._shared.frames import frame_of
from .._shared.mask_options import MaskOptions
from ._cooperative import team_steps

_common_in_keys = stock.ValueEstimatorBase.in_keys.fget


class Steps(NamedTuple):
    """Transitions that are safe to run a recursion over."""

    reward: Tensor
    next_value: Tensor  # 0 at a terminated step
    done: Tensor
    gamma: Tensor
    time_dim: int
    valid: Validity

    def ends(self) -> Tensor:
        """Where a sum over steps stops: at an episode's end, and at the edges of the padding."""
        return self.valid.cut_episodes(self.done, self.time_dim)


class MaskedEstimator(MaskOptions):
    """Evaluates and clears the steps. A subclass writes `_advantage`."""

    _cooperative: bool | None = None
    _sums_over_time = True

    def __init__(self, *args: Any, cooperative: bool | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.cooperative = cooperative
        for name in ("gamma", "lmbda", "rho_thresh", "c_thresh"):
            rate = torch.as_tensor(getattr(self, name, 0))
            if not rate.is_meta and not (rate >= 0).all():
                raise ValueError(f"`{name}` must be 0 or more, found {rate.tolist()}.")

    @property
    def cooperative(self) -> bool | None:
        """Whether the agents share one return. None, which nobody has chosen, counts as False."""
        return self._cooperative

    @cooperative.setter
    def cooperative(self, cooperative: bool | None) -> None:
        if not isinstance(cooperative, bool | None):
            raise TypeError(f"`cooperative` must be True, False or None, found {cooperative!r}.")
        self._cooperative = cooperative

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
        """The advantage and the value target."""
        raise NotImplementedError

    def _data_keys(self) -> list[Any]:
        return [*_common_in_keys(self), *_compat.own_mask_keys(self)]

    def _mask_keys(self, data: TensorDictBase) -> list[Any]:
        keys = super()._mask_keys(data)
        if self.shifted and self.value_network is not None:
            # Such a call writes "shifted_valid", so one that is there already is stale.
            keys = [key for key in keys if key != "shifted_valid"]
        return keys

    def _validity(self, data: TensorDictBase) -> Validity:
        valid = super()._validity(data)
        for key in _compat.own_mask_keys(self):
            require(data, key, "valid")
            valid = valid.within_entry(data, key)
        return valid

    def _target(
        self, data: TensorDictBase, valid: Validity, next_value: Tensor, time_dim: int | None
    ) -> Tensor:
        """The value target from next values that a loss has computed."""
        raise TypeError(
            f"`value_estimator` must be TD(0), TD(1) or TD(λ) here, found {type(self).__name__}."
        )

    def _time_dim(self, data: TensorDictBase, valid: Validity, time_dim: int | None) -> int:
        return time_dim_of(data, time_dim, self) if valid.seams is None else 0

    def _evaluate(
        self, data: TensorDictBase, params: Any, target_params: Any, time_dim: int | None
    ) -> tuple[Tensor, Tensor, Validity]:
        if data.batch_dims < 1:
            raise ValueError("`tensordict` needs a time dimension, found batch size [].")
        valid = self._validity(data)
        time_dim = self._time_dim(data, valid, time_dim)
        valid.team = valid.team and valid.team.along(time_dim)
        _compat.check_recurrent_inputs(self, data, time_dim)
        key, next_key = self.tensor_keys.value, path("next", self.tensor_keys.value)
        if self.value_network is None:
            value, next_value = require(data, key, "value"), require(data, next_key, "value")
            return valid.clear(value), next_value, valid

        inputs = self._network_inputs(data, valid)
        if self.shifted and not self._can_shift(data, valid, time_dim):
            twice = copy.copy(self)
            twice.shifted, twice.deactivate_vmap = False, True  # the network may be recurrent
            value, next_value, _ = twice._call_network(inputs, params, target_params)
            fitted = _compat.room_for_every_step(value, data.batch_size)
        else:
            if self.shifted and valid.keep is not None:
                self._lend_next_inputs(inputs, valid, time_dim)
            value, next_value, fitted = self._call_network(inputs, params, target_params)
        if fitted is not None:
            valid = valid.within(fitted.clone())
            data.set("shifted_valid", fitted)
        value, next_value = valid.clear(value), valid.clear(next_value)
        data.set(key, value).set(next_key, next_value)
        return value, next_value, valid

    def _network_inputs(self, data: TensorDictBase, valid: Validity) -> TensorDictBase:
        network, keys = self.value_network, self.tensor_keys
        inputs = valid.inputs(data, network)
        # A terminal state's value is written, so its indices stay as they are.
        inputs.set("next", valid.next_inputs(data, keys, network, clamp_indices=False))
        if keys.value not in network.in_keys and data.get(path("next", keys.value), None) is None:
            inputs = inputs.exclude(keys.value)  # or TorchRL cannot stack the two time steps
        return valid.with_boolean_ends(inputs, keys)

    def _can_shift(self, data: TensorDictBase, valid: Validity, time_dim: int) -> bool:
        """Whether the slot after a step, along the last dimension, can hold its next state.

        At a seam it cannot. Nor can it under a mask for each agent, where the others' inputs
        would meet the terminal observation of one that has died.
        """
        is_last = time_dim == data.batch_dims - 1
        return is_last and not valid.is_per_agent(data) and valid.seams is None

    def _lend_next_inputs(self, inputs: TensorDictBase, valid: Validity, time_dim: int) -> None:
        """A shifted call takes a step's next value from the slot after it.

        Where that slot is padding, it gets the step's own next input. Being done then costs no
        further slot.
        """
        keys = self.value_network.in_keys
        later = {(x.key, x.members): x.tensor for x in leaves(inputs.get("next"), keys)}
        for leaf in leaves(inputs, keys):
            x = leaf.tensor
            keep = pad_right(fit(valid.keep_for_leaf(leaf, inputs.batch_dims), x.shape), x.ndim)
            dim = time_dim - sum(dim < time_dim for dim, _ in leaf.members)
            lent = previous(later.get((leaf.key, leaf.members), x), dim)
            leaf.replace(torch.where(previous(keep, dim) & ~keep, lent, x))
        for done_key in {path("next", self.tensor_keys.done), ("next", "done")}:
            if (done := inputs.get(done_key, None)) is not None:
                inputs.set(done_key, done & ~valid.cut_episodes(torch.zeros_like(done), time_dim))

    def _call_network(
        self, inputs: TensorDictBase, params: Any, target_params: Any
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if params is not None:
            params = params.detach()
            if target_params is None and not self.shifted:
                target_params = params
        held = params is None and target_params is None and torch.is_grad_enabled()
        skips = self.skip_existing is not None
        with (
            hold_out_net(self.value_network) if held else contextlib.nullcontext(),
            set_skip_existing(self.skip_existing) if skips else contextlib.nullcontext(),
        ):
            call = partial(_compat.call_value_network, self, inputs, params, target_params)
            return under_vmap([self.value_network], call)

    @staticmethod
    def _sanitize_next_obs_nan(data: TensorDictBase, in_keys: Any) -> TensorDictBase:
        """Where TorchRL would replace a NaN that counts, leave it to show."""
        return data

    def _steps(
        self,
        data: TensorDictBase,
        valid: Validity,
        next_value: Tensor,
        time_dim: int | None,
        value: Tensor | None = None,
    ) -> Steps:
        keys = self.tensor_keys
        reward = require(data, path("next", keys.reward), "reward")
        done, end_key = self._flag(data, valid, "done"), path("next", keys.terminated)
        terminated = valid.as_flag(data.get(end_key, done), end_key)
        gamma = self._coefficient("gamma", reward)
        if (skipped := self._steps_skipped(data)) is not None:
            skipped = with_ndim(skipped, reward.ndim).expand_as(reward)
            gamma = gamma ** valid.clear(self._per_agent(skipped, next_value))
        reward, done, terminated = [
            self._per_agent(signal, next_value) for signal in (reward, done, terminated)
        ]
        if done.shape == (*terminated.shape[:-1], 1):  # TQC widens the others to its quantiles
            done = done.expand_as(terminated)
        if not reward.shape == done.shape == terminated.shape == next_value.shape:
            raise ValueError(
                f"`reward`, `done` and `terminated` must have the shape of the values, "
                f"{tuple(next_value.shape)}; found {tuple(reward.shape)}, {tuple(done.shape)} "
                f"and {tuple(terminated.shape)}."
            )
        time_dim = self._time_dim(data, valid, time_dim)
        next_value = Mask(~terminated).clear(valid.clear(widen(next_value)))
        steps = Steps(valid.clear(widen(reward)), next_value, done, gamma, time_dim, valid)
        return team_steps(self, steps, data, value)

    def _steps_skipped(self, data: TensorDictBase) -> Tensor | None:
        """Some of TorchRL's losses leave this entry out of what they hand their estimator."""
        key, frame = self.tensor_keys.steps_to_next_obs, frame_of(self, data)
        return data.get(key, None if frame is None else frame.tensors.get((path(key), ())))

    def _flag(self, data: TensorDictBase, valid: Validity, name: str) -> Tensor:
        key = path("next", getattr(self.tensor_keys, name, name))
        return valid.as_flag(require(data, key, name), key)

    def _coefficient(self, name: str, like: Tensor) -> Tensor:
        """A buffer, moved to the data's device once: a copy at every call would synchronise."""
        if getattr(self, name).device != like.device:
            setattr(self, name, getattr(self, name).to(like.device))
        return getattr(self, name)

    def _per_agent(self, signal: Tensor, value: Tensor) -> Tensor:
        return signal

    def _standardize(
        self,
        x: Tensor,
        data: TensorDictBase,
        valid: Validity,
        eps: float,
        dims: Dims = None,
        correction: int = 1,
    ) -> Tensor:
        if (ids := _compat.group_ids(self, data)) is None:
            return valid.normalize(x, dims, eps, correction)
        ids = valid.clear(pad_right(ids, x.ndim).expand_as(x))
        if isinstance(dims, list):  # each slice along the other dimensions has its own groups
            kept = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
            slices = torch.arange(torch.Size(kept).numel(), device=x.device).view(kept)
            ids = ids * slices.numel() + slices
        return GroupedMask(valid, ids).normalize(x, None, eps)
