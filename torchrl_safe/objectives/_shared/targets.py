"""What a loss takes from its value estimator, and from prioritised replay."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from ...data._keys import path
from ...data._time import time_dim_of
from ...data._validity import Validity


def is_ours(estimator: Any) -> bool:
    return hasattr(estimator, "_mask_rules")


def present(loss: Any, data: TensorDictBase, acting: Validity) -> Validity:
    """Whose next states are read. To its team, an agent with no legal action is still there."""
    return acting if acting.team is None else loss._validity(data)


def bootstrap(loss: Any, data: TensorDictBase, valid: Validity, next_value: Tensor) -> Tensor:
    """The estimator's target from `[...]` next values, of which it reads those that count."""
    estimator, next_value = loss.value_estimator, next_value.unsqueeze(-1)
    if is_ours(estimator) and valid.team is not None:
        target = estimator._target(data, present(loss, data, valid), next_value, None)
        return valid.clear(target.squeeze(-1))
    if is_ours(estimator):
        return estimator._target(data, valid, next_value, None).squeeze(-1)
    next_value = valid.continuing(data, loss.tensor_keys).clear(next_value)
    data = estimator_input(loss, data, valid)
    data.set(path("next", estimator.tensor_keys.value), next_value)
    return estimator.value_estimate(data, next_value=next_value).squeeze(-1)


def estimator_input(loss: Any, data: TensorDictBase, valid: Validity) -> TensorDictBase:
    """A copy for the estimator. One that is not ours gets it cleared, and cut at the gaps."""
    estimator = loss.value_estimator
    if is_ours(estimator):
        return data.copy()
    data = valid.with_boolean_ends(data.copy(), loss.tensor_keys)
    if valid.keep is not None:
        cleared = valid.inputs(data, estimator.value_network, keys=list(data.keys()))
        # A copied row must not come to count.
        data = cleared.update(data.select(*loss._mask_keys(data)))
    return valid.truncated_at_gaps(data, loss.tensor_keys, time_dim_of(data, None, estimator))


def priority_weight(loss: Any, data: TensorDictBase) -> Tensor | None:
    """Prioritised replay's weights, if the loss takes them and `data` has them."""
    key = getattr(getattr(loss, "tensor_keys", None), "priority_weight", None)
    is_used = key is not None and loss.use_prioritized_weights in (True, "auto")
    return data.get(key, None) if is_used else None
