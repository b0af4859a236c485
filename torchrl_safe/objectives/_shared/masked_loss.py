"""The base of every loss: its mask options, its value estimator and its priority weights."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives.value import ValueEstimatorBase

from ... import _compat
from ...data._keys import path
from ...data._validity import Validity
from ...functional._checks import check_choice
from ..value import _upgrade
from ..value._masked_estimator import MaskedEstimator
from ..value._td import TemporalDifference
from .skipping import Skipping, refuse_to_skip

# What a loss shares with its estimator.
_BRIEFING = ("_loss_mask_key", "_fill", "_ranks", "_agent_keys", "_guessed", "_given")


class MaskedLoss(Skipping):
    """Comes before one of TorchRL's losses in the bases. A subclass writes `forward`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _compat.inherit_annotations(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_choice("reduction", getattr(self, "reduction", "mean"), ("mean", "sum", "none"))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _BRIEFING:
            self._brief_estimator([name])

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Any:
        """As in TorchRL. The estimator takes this loss's mask, and applies it in the same way."""
        result = super().make_value_estimator(value_type, **hyperparams)
        if not isinstance(value_type, ValueEstimatorBase):
            _upgrade(self._value_estimator)
        self._brief_estimator(_BRIEFING)
        return result

    def _priority_weight(self, data: TensorDictBase) -> Tensor | None:
        """Prioritised replay's weights, if this loss takes them and `data` has them."""
        key = getattr(self.tensor_keys, "priority_weight", None)
        is_used = key is not None and self.use_prioritized_weights in (True, "auto")
        return data.get(key, None) if is_used else None

    def _may_vary(self, network: nn.Module) -> bool:
        """Whether a second pass could differ from the first, or change the network's state."""
        return self.vmap_randomness != "error" or len(list(network.buffers())) > 0

    def _bootstrap(self, data: TensorDictBase, valid: Validity, next_value: Tensor) -> Tensor:
        """The estimator's target from `[...]` next values, of which it reads those that count."""
        estimator, next_value = self.value_estimator, next_value.unsqueeze(-1)
        if isinstance(estimator, TemporalDifference):
            return estimator._target(data, valid, next_value, None).squeeze(-1)
        next_value = valid.continuing(data, self.tensor_keys).clear(next_value)
        data = self._estimator_input(data, valid)
        data.set(path("next", estimator.tensor_keys.value), next_value)
        return estimator.value_estimate(data, next_value=next_value).squeeze(-1)

    def _estimator_input(self, data: TensorDictBase, valid: Validity) -> TensorDictBase:
        """A copy for the estimator. One that is not ours gets it cleared, and cut at the gaps."""
        estimator = self.value_estimator
        if isinstance(estimator, MaskedEstimator):
            return data.copy()
        data = valid.with_boolean_ends(data.copy(), self.tensor_keys)
        if valid.keep is not None:
            cleared = valid.inputs(data, estimator.value_network, keys=list(data.keys()))
            # A copied row must not come to count.
            data = cleared.update(data.select(*self._mask_keys(data)))
        return valid.truncated_at_gaps(data, self.tensor_keys, self._time_dim_of(data, None))

    def _time_dim_of(self, data: TensorDictBase, time_dim: int | None) -> int:
        if self._value_estimator is None:
            return super()._time_dim_of(data, time_dim)
        return self._value_estimator._get_time_dim(None, data)

    def _check_can_skip(self, data: TensorDictBase) -> None:
        estimator = self._value_estimator
        if isinstance(estimator, MaskedEstimator):
            estimator._check_can_skip(data)
        elif (time_dim := getattr(estimator, "time_dim", None)) not in (None, 0, -1):
            raise refuse_to_skip("time_dim", time_dim)

    def _brief_estimator(self, options: Iterable[str]) -> None:
        if isinstance(estimator := self._value_estimator, MaskedEstimator):
            for option in options:
                setattr(estimator, option, getattr(self, option))
