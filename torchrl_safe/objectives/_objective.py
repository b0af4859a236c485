"""The base of every loss: it has a value estimator of ours, which masks as the loss does."""

from __future__ import annotations

from collections.abc import Iterable
from inspect import getattr_static
from typing import Any

from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor, nn
from torchrl.objectives import LossModule, ValueEstimators
from torchrl.objectives.utils import _cache_values
from torchrl.objectives.value import ValueEstimatorBase

from .. import _compat
from ..estimators._adopting import adopted
from ..estimators._estimator import Estimator
from ..functional._checks import check_choice
from ..masking._calls import networks_in
from ..masking._entries import path
from ..masking._inputs import filled
from ..masking._memory import is_recurrent
from ..masking._options import BatchModule
from ..masking._preparing import mark_ends
from ..masking._reading import Reading, groups_of
from ..masking._rules import refuse_to_skip
from ..masking._validity import Validity

# What a loss shares with its estimator.
_BRIEFING = ("_loss_mask_key", "_fill", "_ranks", "_agent_keys")
# The code that all of TorchRL's cached properties share.
_CACHING = _cache_values(id).__code__


class Objective(BatchModule):
    """Comes before one of TorchRL's losses in the bases. A subclass writes `forward`."""

    _value_estimator: ValueEstimatorBase | None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _compat.inherit_annotations(cls)
        if cls._mask_rules.is_foreign:
            _stop_caching(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_choice("reduction", getattr(self, "reduction", "mean"), ("mean", "sum", "none"))
        self._spare_memory_from_vmap()

    def __setattr__(self, name: str, value: Any) -> None:
        is_estimator = name == "_value_estimator"
        super().__setattr__(name, adopted(value) if is_estimator else value)
        if is_estimator or name in _BRIEFING:
            brief(self._value_estimator, self, _BRIEFING if is_estimator else [name])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle may hold an estimator of TorchRL's."""
        super().__setstate__(state)
        if (ours := adopted(self._value_estimator)) is not self._value_estimator:
            self._value_estimator = ours
        brief(self._value_estimator, self, ())

    def set_keys(self, **keys: NestedKey) -> None:
        """As in TorchRL. The group that holds the action, value or reward says who is alive."""
        super().set_keys(**keys)
        brief(self._value_estimator, self, ())

    def convert_to_functional(
        self, module: nn.Module, module_name: str, *args: Any, **kwargs: Any
    ) -> None:
        """As in TorchRL, which gives a network aliases of the weights that another one trains."""
        super().convert_to_functional(module, module_name, *args, **kwargs)
        network, params = getattr(self, module_name), getattr(self, f"{module_name}_params")
        if pairs := _recurrent_aliases(network, params):
            self.__dict__.setdefault("_borrowed", []).extend(pairs)

    def make_value_estimator(
        self,
        value_type: ValueEstimators | ValueEstimatorBase | type | None = None,
        *,
        cooperative: bool | None = None,
        **hyperparams: Any,
    ) -> Any:
        """As in TorchRL. The estimator takes this loss's mask, and `cooperative` as `GAE` does."""
        result = super().make_value_estimator(value_type, **hyperparams)
        if cooperative is not None and isinstance(self._value_estimator, Estimator):
            self._value_estimator.cooperative = cooperative
        elif cooperative and self._value_estimator is not None:
            raise TypeError(
                "`cooperative` needs one of torchrl_safe's estimators, found "
                f"{type(self._value_estimator)}. Pass one of those, or one of `ValueEstimators`."
            )
        return result

    def _spare_memory_from_vmap(self) -> None:
        """TorchRL runs an ensemble under `vmap`, which cannot run a recurrent layer."""
        if type(self)._make_vmap is not LossModule._make_vmap and is_recurrent(networks_in(self)):
            self.deactivate_vmap = True
            self._make_vmap()

    def _check_can_skip(self, data: TensorDictBase) -> None:
        estimator = self._value_estimator
        time_dim = (
            None if isinstance(estimator, Estimator) else getattr(estimator, "time_dim", None)
        )
        if time_dim not in (None, 0, -1):
            raise refuse_to_skip("time_dim", time_dim)


def bootstrap(loss: Objective, batch: Reading, acting: Validity, next_value: Tensor) -> Tensor:
    """The estimator's target, `[...]`, from next values of that shape.

    Only the rows of `acting` train. To its team, an agent with no legal action is still there.
    """
    estimator, next_value = loss.value_estimator, next_value.unsqueeze(-1)
    if not isinstance(estimator, Estimator):
        data, next_value = for_a_stranger(estimator, batch), batch.bootstraps.clear(next_value)
        data.set(path("next", estimator.tensor_keys.value), next_value)
        return acting.clear(estimator.value_estimate(data, next_value=next_value).squeeze(-1))
    if (estimator._sums_over_time or estimator.average_rewards) and not batch.is_team:
        batch = batch.within(acting)
    return acting.clear(estimator._target(batch, next_value).squeeze(-1))


def for_a_stranger(estimator: ValueEstimatorBase, batch: Reading) -> TensorDictBase:
    """A copy for a user's own estimator: filled where masked, and `done` where a return ends."""
    data, valid = batch.data, batch.valid
    options = ("average_gae", "average_rewards", "average_adv")
    averaged = [name for name in options if getattr(estimator, name, False)]
    if averaged and valid.keep is not None:
        raise ValueError(
            f"With `{averaged[0]}`, {type(estimator).__name__} would take the masked rows into its "
            "statistics. Derive it from one of torchrl_safe's estimators."
        )
    # A copied row must not come to count.
    copy = filled(data, valid, list(data.keys())).update(data.select(*batch.masks))
    mark_ends(copy, batch, batch.ends)
    return copy


def brief(estimator: object, loss: Objective, options: Iterable[str] = _BRIEFING) -> None:
    """Have an estimator of ours mask as `loss` does."""
    if isinstance(estimator, Estimator):
        estimator._groups_of_loss = tuple(groups_of(loss.tensor_keys))
        for option in options:
            setattr(estimator, option, getattr(loss, option))


def _stop_caching(cls: type) -> None:
    """Have TorchRL detach its parameters anew at each call.

    cuDNN moves a recurrent layer's weights to a new buffer whenever others were swapped in, and
    detached parameters that were kept from an earlier call then stop following the trained ones.
    """
    for name in dir(cls):
        getter = getattr(getattr_static(cls, name), "fget", None)
        if getattr(getter, "__code__", None) is _CACHING:
            setattr(cls, name, property(getter.__wrapped__))  # type: ignore[union-attr]


def _recurrent_aliases(network: nn.Module, params: TensorDictBase) -> list[tuple[Tensor, Tensor]]:
    """Each entry of `params` that is an alias of a recurrent layer's weight, with that weight."""
    return [
        (entry, weight)
        for prefix, layer in network.named_modules()
        if isinstance(layer, nn.RNNBase)
        for name, weight in layer.named_parameters(prefix, recurse=False)
        if not isinstance(entry := params.get(tuple(name.split("."))), nn.Parameter)
    ]
