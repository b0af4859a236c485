"""The base of every loss: it has a value estimator of ours, which masks as the loss does."""

from __future__ import annotations

from collections.abc import Iterable
from inspect import getattr_static, signature
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor, nn
from torchrl.objectives.utils import _cache_values
from torchrl.objectives.value import ValueEstimatorBase

from ... import _compat
from ...functional._checks import check_choice
from .mask_options import MaskOptions
from .rules import refuse_to_skip
from .targets import is_ours

# Our estimator for each of TorchRL's. The package `value` enters them.
ESTIMATORS: dict[type, type] = {}
# What a loss shares with its estimator.
_BRIEFING = ("_loss_mask_key", "_fill", "_ranks", "_agent_keys", "_guessed")
# The code that all of TorchRL's cached properties share.
_CACHING = _cache_values(id).__code__


class MaskedLoss(MaskOptions):
    """Comes before one of TorchRL's losses in the bases. A subclass writes `forward`."""

    _value_estimator: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _compat.inherit_annotations(cls)
        if cls._mask_rules.is_foreign:  # our own code reads no cached parameters
            _stop_caching(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_choice("reduction", getattr(self, "reduction", "mean"), ("mean", "sum", "none"))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _BRIEFING:
            _brief_estimator(self, [name])

    def __getattr__(self, name: str) -> Any:
        # An alias of a weight that cuDNN has moved would keep its old values for ever.
        for alias, weight in self.__dict__.get("_borrowed", {}).get(name, ()):
            alias.data = weight.data.expand_as(alias)
        return super().__getattr__(name)

    def convert_to_functional(
        self, module: Any, module_name: str, *args: Any, **kwargs: Any
    ) -> None:
        """As in TorchRL, which gives a network aliases of the weights that another one trains."""
        super().convert_to_functional(module, module_name, *args, **kwargs)
        name = f"{module_name}_params"
        if pairs := _recurrent_aliases(getattr(self, module_name), getattr(self, name)):
            self.__dict__.setdefault("_borrowed", {})[name] = pairs

    def make_value_estimator(
        self, value_type: Any = None, *, cooperative: bool | None = None, **hyperparams: Any
    ) -> Any:
        """As in TorchRL. The estimator takes this loss's mask, and `cooperative` as `GAE` does."""
        result = super().make_value_estimator(value_type, **hyperparams)
        theirs = self._value_estimator
        if type(theirs) in ESTIMATORS and not isinstance(value_type, ValueEstimatorBase):
            self._value_estimator = _counterpart(theirs, hyperparams)
        _brief_estimator(self, _BRIEFING)
        if cooperative is not None and is_ours(self._value_estimator):
            self._value_estimator.cooperative = cooperative
        elif cooperative:
            raise TypeError(
                "`cooperative` needs one of torchrl_safe's estimators, found "
                f"{type(self._value_estimator)}. Pass one of those, or one of `ValueEstimators`."
            )
        return result

    def _mask_keys(self, data: TensorDictBase) -> list[NestedKey]:
        keys = super()._mask_keys(data)
        may_drop = getattr(self._value_estimator, "shifted", False) and "shifted_valid" not in keys
        return [*keys, "shifted_valid"] if may_drop and "shifted_valid" in data else keys

    def _check_can_skip(self, data: TensorDictBase) -> None:
        estimator = self._value_estimator
        time_dim = None if is_ours(estimator) else getattr(estimator, "time_dim", None)
        if time_dim not in (None, 0, -1):
            raise refuse_to_skip("time_dim", time_dim)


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


def _counterpart(theirs: Any, hyperparams: dict[str, Any]) -> Any:
    """Our estimator, with the networks, keys and defaults that the loss has given TorchRL's."""
    kind = ESTIMATORS[type(theirs)]
    # The keys that a constructor takes are deprecated, but for `group_key`.
    names = [x for x in signature(kind).parameters if x == "group_key" or not x.endswith("_key")]
    options = {name: getattr(theirs, name) for name in names if hasattr(theirs, name)}
    for name, buffer in theirs.named_buffers(recurse=False):
        # The caller's number may be more precise, but a loss may also have chosen another.
        given = torch.as_tensor(hyperparams.get(name, torch.nan), dtype=buffer.dtype).to(buffer)
        options[name] = hyperparams[name] if given.equal(buffer) else buffer.tolist()
    ours = kind(**options | {"device": theirs.gamma.device})
    ours._tensor_keys = theirs._tensor_keys
    return ours


def _brief_estimator(loss: Any, options: Iterable[str]) -> None:
    if is_ours(estimator := loss._value_estimator):
        for option in options:
            setattr(estimator, option, loss.fill if option == "_fill" else getattr(loss, option))
