"""What every value estimator shares: its options, and the values of both states of each step."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import dispatch, set_skip_existing
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.objectives import value as stock
from torchrl.objectives.utils import hold_out_net

from .. import _compat
from ..functional._checks import assert_async
from ..functional._groups import GroupedMask
from ..functional._mask import Dims
from ..masking._entries import Key, leaves, path, require
from ..masking._inputs import inputs, next_inputs
from ..masking._memory import is_recurrent
from ..masking._options import BatchModule
from ..masking._preparing import with_plain_flags
from ..masking._reading import SHIFTED, Reading, agents_groups, groups_of
from ..masking._time import previous
from ..masking._validity import either, fit, pad_right
from ..networks._calling import Params
from ..networks._unrolling import missing_states, unrolled
from ._steps import Steps

_common_in_keys = stock.ValueEstimatorBase.in_keys.fget
_OVERLAP = (
    "The batch holds n-step sums from MultiStep, which overlap, and this estimator would add them "
    "up. Use TD0Estimator on it, or leave MultiStep out."
)


class Estimator(BatchModule):
    """Comes before one of TorchRL's estimators in the bases. A subclass writes `_advantage`."""

    _sums_over_time = True
    _groups_of_loss: tuple[Key, ...] = ()

    def __init__(self, *args: Any, cooperative: bool | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.cooperative = cooperative
        self._check_settings()

    @property
    def cooperative(self) -> bool | None:
        """Whether the agents share one return. With None they do if they share one reward."""
        return self._cooperative

    @cooperative.setter
    def cooperative(self, cooperative: bool | None) -> None:
        if not isinstance(cooperative, bool | None):
            raise TypeError(f"`cooperative` must be True, False or None, found {cooperative!r}.")
        self._cooperative = cooperative

    @property
    def deactivate_vmap(self) -> bool:
        """As in TorchRL, but always set for a recurrent network, which `vmap` cannot run."""
        return vars(self).get("deactivate_vmap") or is_recurrent([self.value_network])

    @deactivate_vmap.setter
    def deactivate_vmap(self, value: bool) -> None:
        self.__dict__["deactivate_vmap"] = value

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
            value, next_value, batch = self._evaluate(tensordict, params, target_params, time_dim)
            advantage, target = self._advantage(batch, value, next_value)
            tensordict.set(self.tensor_keys.advantage, batch.valid.clear(advantage))
            return tensordict.set(self.tensor_keys.value_target, batch.valid.clear(target))

    def _advantage(
        self, batch: Reading, value: Tensor, next_value: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The advantage and the value target, in the values' shape."""
        raise NotImplementedError

    def _target(self, batch: Reading, next_value: Tensor) -> Tensor:
        """The value target from next values that a loss has computed."""
        raise TypeError(
            f"`value_estimator` must be TD(0), TD(1) or TD(λ) here, found {type(self).__name__}."
        )

    def _check_settings(self) -> None:
        for name in ("gamma", "lmbda", "rho_thresh", "c_thresh"):
            rate = torch.as_tensor(getattr(self, name, 0))
            if not rate.is_meta and not (rate >= 0).all():
                raise ValueError(f"`{name}` must be 0 or more, found {rate.tolist()}.")

    def _data_keys(self) -> list[NestedKey]:
        return [*_common_in_keys(self), *_compat.own_mask_keys(self)]

    def _mask_groups(self, data: TensorDictBase) -> list[Key]:
        return list(dict.fromkeys([*groups_of(self.tensor_keys), *self._groups_of_loss]))

    def _mask_keys(self, data: TensorDictBase) -> list[Key]:
        keys = super()._mask_keys(data)
        if self.shifted and self.value_network is not None:
            # Such a call writes "shifted_valid", so one that is there already is stale.
            keys = [key for key in keys if key != SHIFTED]
        for key in _compat.own_mask_keys(self):
            require(data, key, "valid")
            keys.append(path(key))
        return keys

    def _steps(self, batch: Reading, next_value: Tensor, value: Tensor | None = None) -> Steps:
        if self._sums_over_time and batch.overlapping is not None:
            assert_async(batch.overlapping <= 1, _OVERLAP)
        return Steps.of(batch, self._coefficient("gamma", next_value), next_value, value)

    def _evaluate(
        self, data: TensorDictBase, params: Params, target_params: Params, time_dim: int | None
    ) -> tuple[Tensor, Tensor, Reading]:
        """The values and the next values, which are written too, and the batch's reading."""
        if data.batch_dims < 1:
            raise ValueError("`tensordict` needs a time dimension, found batch size [].")
        batch = self._reading(data, time_dim)
        _compat.check_recurrent_inputs(self, data, batch.time_dim)
        key, next_key = self.tensor_keys.value, path("next", self.tensor_keys.value)
        if self.value_network is None:
            value, next_value = require(data, key, "value"), require(data, next_key, "value")
            self._check_no_mask_is_missed(batch, value)
            return batch.valid.clear(value), next_value, batch

        given = self._network_inputs(batch, params if target_params is None else target_params)
        if self.shifted and not _can_shift(batch):
            twice = copy.copy(self)
            twice.shifted, twice.deactivate_vmap = False, True
            value, next_value, _ = twice._call_network(given, params, target_params)
            fitted = _compat.room_for_every_step(value, data.batch_size)
        else:
            if self.shifted:
                self._arrange_slots(given, batch)
            value, next_value, fitted = self._call_network(given, params, target_params)
        self._check_no_mask_is_missed(batch, value)
        if fitted is not None:
            batch = batch.within(batch.valid.within(fitted.clone()))
            data.set(SHIFTED, fitted)
        value, next_value = batch.valid.clear(value), batch.valid_next.clear(next_value)
        data.set(key, value).set(next_key, next_value)
        return value, next_value, batch

    def _check_no_mask_is_missed(self, batch: Reading, value: Tensor) -> None:
        """Values for each agent that lie in no group may be those of a group that has a mask."""
        data = batch.data
        if value.ndim <= data.batch_dims + 1 or self._loss_mask_key != "auto":
            return
        is_unsettled = not (batch.valid.is_per_agent(data) or self._mask_groups(data))
        for group in agents_groups(data) if is_unsettled else ():
            if data.get((*group, "mask")).numel() == value.shape[:-1].numel():
                raise ValueError(
                    f"The values have shape {tuple(value.shape)}, as if for the agents of {group}, "
                    f"but no key names that group. Pass loss_mask_key={(*group, 'mask')} if that "
                    "says who is alive, or else None."
                )

    def _network_inputs(self, batch: Reading, next_params: Params) -> TensorDictBase:
        """Both states, with the same entries, since TorchRL stacks them."""
        network, key = self.value_network, self.tensor_keys.value
        # A terminal state's value is written, so its indices stay as they are.
        later = next_inputs(batch, network, clamp_indices=False)
        now, later = inputs(batch, network), unrolled(later, batch, network, next_params)
        for state in missing_states(batch, network):
            now.setdefault(state, torch.zeros_like(later.get(state)))
        if key not in network.in_keys and later.get(key, None) is None:
            now = now.exclude(key)
        return now.set("next", later)

    def _arrange_slots(self, given: TensorDictBase, batch: Reading) -> None:
        """A shifted call takes a step's next value from the slot after it, unless it is `done`.

        Where that slot is padding, it gets the step's own next input, so that no further slot is
        needed.
        """
        keys, valid, time = self.value_network.in_keys, batch.valid, batch.time_dim
        later = {(x.key, x.members): x.tensor for x in leaves(given.get("next"), keys)}
        for leaf in leaves(given, keys) if valid.keep is not None else ():
            x, dim = leaf.tensor, time - sum(dim < time for dim, _ in leaf.members)
            keep = pad_right(fit(valid.keep_for_leaf(leaf, given.batch_dims), x.shape), x.ndim)
            lent = previous(later.get((leaf.key, leaf.members), x), dim)
            leaf.replace(torch.where(previous(keep, dim) & ~keep, lent, x))
        with_plain_flags(given, batch)
        for key in {batch.key("done"), ("next", "done")}:
            if (done := given.get(key, None)) is not None:
                done = either(done, batch.team_stops)
                given.set(
                    key, done if batch.gaps is None else done & ~pad_right(batch.gaps, done.ndim)
                )

    def _call_network(
        self, given: TensorDictBase, params: Params, target_params: Params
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
            return _compat.call_value_network(self, given, params, target_params)

    @staticmethod
    def _sanitize_next_obs_nan(data: TensorDictBase, in_keys: list[NestedKey]) -> TensorDictBase:
        """Where TorchRL would replace a NaN that counts, leave it to show."""
        return data

    def _coefficient(self, name: str, like: Tensor) -> Tensor:
        """A buffer, moved to the data's device once: a copy at every call would synchronise."""
        if (buffer := getattr(self, name)).device != like.device:
            setattr(self, name, buffer := buffer.to(like.device))
        return buffer

    def _standardize(
        self, x: Tensor, batch: Reading, eps: float, dims: Dims = None, correction: int = 1
    ) -> Tensor:
        """`x` with mean 0 and deviation 1 over what counts, within each group of `group_key`."""
        if (ids := _compat.group_ids(self, batch.data)) is None:
            return batch.valid.normalize(x, dims, eps, correction)
        ids = batch.valid.clear(pad_right(ids, x.ndim).expand_as(x))
        if isinstance(dims, list):  # each slice along the other dimensions has its own groups
            kept = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
            slices = torch.arange(torch.Size(kept).numel(), device=x.device).view(kept)
            ids = ids * slices.numel() + slices
        return GroupedMask(batch.valid, ids).normalize(x, None, eps)


def _can_shift(batch: Reading) -> bool:
    """Whether the slot after a step, along the last dimension, can hold its next state.

    At a seam it cannot. Nor can it under a mask for each agent, where the others' inputs would
    meet the terminal observation of one that has died.
    """
    is_last = batch.time_dim == batch.data.batch_dims - 1
    return is_last and not batch.valid.is_per_agent(batch.data) and batch.seams is None
