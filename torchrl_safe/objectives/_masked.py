"""`masked`, which puts any loss under the promise."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torchrl.modules import recurrent_mode
from torchrl.objectives import LossModule

from ..data._recurrence import restart_next
from ..data._validity import Validity
from ._shared.covering import Covering
from ._shared.mask_options import MaskKey, MaskOptions
from ._shared.masked_loss import MaskedLoss
from ._shared.signatures import show_arguments
from ._shared.terms import cover_terms
from .value._masked_estimator import MaskedEstimator

_OPTIONS = ("loss_mask_key", "fill", "agent_keys")


def masked(
    loss: Any = None,
    /,
    *,
    loss_mask_key: MaskKey = "auto",
    fill: str | None = None,
    agent_keys: list[NestedKey] | None = None,
    reads_mask: bool = False,
) -> Any:
    """Put a loss that was written as if there were no padding under the promise.

    By default it gets a flat batch of the rows that count, and what it returns or writes for each
    row goes back to that row's place, with 0 elsewhere. If no row counts, its results and their
    gradients are 0. Other arguments are passed as they are. NaN and ±inf in a terminated step's
    next state are replaced.

    On a class, that covers `forward`, and each public method with "loss" in its name or an argument
    called `tensordict`. The subclass that is returned takes the next three arguments itself. On a
    function they are given here, or as keywords of a call.

    Args:
        loss: A `LossModule` class, or a function of a tensordict. Without it, a decorator results.
        loss_mask_key: The validity mask, as in `PPOLoss`.
        fill: `"skip"`, `"zeros"` or `"copy"`. By default it skips, and warns once if that flattens
            a batch of several dimensions.
        agent_keys: As in `PPOLoss`.
        reads_mask: Says that the loss takes each of its means under `("collector", "mask")`, which
            it is then always given. `"zeros"`, `"copy"` and a mask for each agent need that.
    """
    options: dict[str, Any] = {
        "loss_mask_key": loss_mask_key,
        "fill": fill,
        "agent_keys": agent_keys,
    }
    if loss is None:
        return functools.partial(masked, reads_mask=reads_mask, **options)
    if isinstance(loss, type) and issubclass(loss, LossModule):
        if (loss_mask_key, fill, agent_keys) != ("auto", None, None):
            raise TypeError(f"Pass {list(_OPTIONS)} to {loss.__name__}(...), not to `masked`.")
        return _masked_class(loss, reads_mask)
    if isinstance(loss, type | LossModule) or not callable(loss):
        found = getattr(loss, "__name__", type(loss))
        raise TypeError(
            f"`masked` takes a subclass of LossModule or a function of a tensordict, found "
            f"{found}. For a loss module, write masked(LossClass)(...)."
        )
    return _masked_function(loss, reads_mask, options)


class Masked(Covering, MaskedLoss):
    """Comes before a `LossModule` in the bases, and covers its terms, the inherited ones too."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if issubclass(cls, LossModule):
            cover_terms(cls, ["forward", *sorted(set(dir(cls)) - set(dir(LossModule)))])

    def _has_estimator(self) -> bool:
        return self.default_value_estimator is not None or self._value_estimator is not None

    def _has_masked_estimator(self) -> bool:
        return self._has_estimator() and isinstance(self.value_estimator, MaskedEstimator)


def _masked_class(loss: type, reads_mask: bool) -> type:
    is_covered = issubclass(loss, Masked)
    if issubclass(loss, MaskOptions) and not is_covered:
        raise TypeError(
            f'{loss.__name__} masks for itself, so it needs no `masked`. With fill="skip", that '
            "covers the methods of a subclass too."
        )
    if not is_covered and (taken := _private_names(Masked) & _private_names(loss)):
        raise TypeError(
            f"`masked` needs the names {sorted(taken)}. Rename those in {loss.__name__}."
        )
    names = ("__module__", "__qualname__", "__doc__")
    namespace = {name: getattr(loss, name) for name in names} | {"_reads_mask": reads_mask}
    for theirs, ours in (("loss_mask_key", "_loss_mask_key"), ("group", "group")):
        if isinstance(value := getattr(loss, theirs, None), str | tuple | list):
            namespace[ours] = value  # which our property would hide
    bases = (loss,) if is_covered else (Masked, loss)
    return show_arguments(types.new_class(loss.__name__, bases, {}, lambda x: x.update(namespace)))


def _private_names(cls: type) -> set[str]:
    """Those of its own that a class adds to `LossModule`."""
    own = [base for base in cls.__mro__ if base not in LossModule.__mro__]
    names = {name for base in own for name in vars(base) if name[0] == "_" != name[1:2]}
    return names - set(dir(LossModule)) - {"_in_keys"}


class _Function(Covering):
    """Holds a function's options, and calls it as a term."""

    def __init__(self, function: Callable[..., Any], reads_mask: bool, **options: Any) -> None:
        super().__init__(**options)
        self._reads_mask = reads_mask
        self._function = functools.partial(function)  # so that a module is not taken for a network

    def loss(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def _call_without_batch(self, call: Any) -> Any:
        found = [type(x).__name__ for x in (*call.args, *call.kwargs.values())]
        raise TypeError(f"{self._title()} needs a tensordict among its arguments, found {found}.")

    def _prepared(
        self, data: TensorDictBase, valid: Validity, networks: list[Any]
    ) -> TensorDictBase:
        inputs = super()._prepared(data, valid, networks)
        if recurrent_mode() and inputs.get("next", None) is not None:
            valid.restart_after_truncations(inputs)
            restart_next(inputs.get("next"), inputs)
        return inputs

    def _is_recurrent(self) -> bool:
        return True  # its networks are out of sight

    def _title(self) -> str:
        return getattr(self._function.func, "__name__", "The function")


def _masked_function(
    function: Callable[..., Any], reads_mask: bool, options: dict[str, Any]
) -> Callable[..., Any]:
    usual = _Function(function, reads_mask, **options)

    @functools.wraps(function, updated=())
    def covered(*args: Any, **kwargs: Any) -> Any:
        given = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
        holder = _Function(function, reads_mask, **options | given) if given else usual
        return holder.loss(*args, **kwargs)

    return covered
