"""`masked`, which puts any loss under the promise."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from tensordict.utils import NestedKey
from torchrl.objectives import LossModule

from ..functional._distributed import Group
from ..masking._calls import call
from ..masking._options import BatchModule
from ..masking._reading import VALID, MaskKey, Reading
from ..masking._rules import Rules, title
from ..masking._signatures import keywords, show_arguments
from ._objective import Objective

_OPTIONS = ("loss_mask_key", "fill", "agent_keys")


class _Default(str):
    """Can be told from the same text, passed on purpose."""


_AUTO = _Default("auto")


def masked(
    loss: Any = None,
    /,
    *,
    loss_mask_key: MaskKey = "auto",
    fill: str | None = None,
    agent_keys: list[NestedKey] | None = None,
    group: Group = None,
    reads_mask: bool = False,
) -> Any:
    """Put a loss that was written as if there were no padding under the promise.

    Under `fill="skip"` it gets a flat batch of the rows that count, and what it returns or writes
    for each row goes back to that row's place, with 0 elsewhere. If no row counts, its results and
    their gradients are 0. Other arguments are passed as they are. NaN and ±inf in a terminated
    step's next state are replaced.

    On a class, that covers each public method that is handed a tensordict, unless it is
    `unmasked`. The subclass that is returned takes the next four arguments itself. On a function
    they are given here, or as keywords of a call.

    Args:
        loss: A `LossModule` class, or a function of a tensordict. Without it, a decorator results.
        loss_mask_key: The validity mask, as in `PPOLoss`.
        fill: `"skip"`, `"zeros"` or `"copy"`. By default it skips in a flat batch, and under
            BatchNorm. In any other it needs `reads_mask`, or asks.
        agent_keys: As in `PPOLoss`.
        group: A process group, for a loss whose scalars are plain means over the rows, or sums if
            its `reduction` is `"sum"`. They then cover all ranks' rows. A loss that has a `group`
            of its own keeps it.
        reads_mask: Says that the loss takes each of its means under `("collector", "mask")`, which
            it is then always given. `"zeros"`, `"copy"` and a mask for each agent need that.
    """
    options: dict[str, Any] = {
        "loss_mask_key": loss_mask_key,
        "fill": fill,
        "agent_keys": agent_keys,
        "group": group,
    }
    if loss is None:
        return functools.partial(masked, reads_mask=reads_mask, **options)
    if isinstance(loss, type) and issubclass(loss, LossModule):
        if (loss_mask_key, fill, agent_keys, group) != ("auto", None, None, None):
            raise TypeError(f"Pass {list(options)} to {loss.__name__}(...), not to `masked`.")
        return _masked_class(loss, reads_mask)
    if isinstance(loss, type | LossModule) or not callable(loss):
        found = getattr(loss, "__name__", type(loss))
        raise TypeError(
            f"`masked` takes a subclass of LossModule or a function of a tensordict, found "
            f"{found}. For a loss module, write masked(LossClass)(...)."
        )
    return _masked_function(loss, reads_mask, options)


class ForeignLoss(Objective):
    """Comes before code that knows nothing of masks in the bases, and covers all its terms."""

    _mask_rules = Rules(is_foreign=True, is_users=True)

    def __init__(
        self,
        *args: Any,
        loss_mask_key: MaskKey = _AUTO,
        fill: str | None = None,
        agent_keys: list[NestedKey] | None = None,
        **kwargs: Any,
    ) -> None:
        group = None
        if "group" in kwargs and _is_group(kwargs["group"]) and not _names_group(type(self)):
            group = kwargs.pop("group")
        super(BatchModule, self).__init__(*args, **kwargs)
        self._ranks = None  # from here on, `group` is no longer set by the loss's constructor
        self._spare_memory_from_vmap()
        # What is not passed stays as the loss's own constructor has set it.
        if loss_mask_key is not _AUTO:
            self.loss_mask_key = loss_mask_key
        if agent_keys is not None:
            self.agent_keys = agent_keys
        if fill is not None:
            self.fill = fill
        if group is not None:
            self.group = group

    @property
    def group(self) -> Any:
        """The process group, unless the loss has a `group` of its own."""
        own = vars(self) | self._modules
        return own["group"] if "group" in own else BatchModule.group.fget(self)  # type: ignore[attr-defined]

    @group.setter
    def group(self, group: Any) -> None:
        is_own = "group" in vars(self) or "_ranks" not in vars(self)
        if is_own or not _is_group(group):
            self.__dict__["group"] = group
        else:
            BatchModule.group.fset(self, group)  # type: ignore[attr-defined]

    def _hand_over_mask(self, batch: Reading, is_empty: bool) -> None:
        if self._mask_rules.reads_mask:
            batch.data.set(VALID, batch.valid.spread_over(batch.data))
        elif batch.valid.keep is not None and not is_empty:
            raise ValueError(
                f"{would_count(self, batch)} If the loss takes each of its means under the entry "
                f"{VALID}, say so with masked(..., reads_mask=True)."
            )

    def _loss_mask_keys(self) -> tuple[NestedKey, ...]:
        """The masks under which TorchRL's own code reduces."""
        return (VALID,) if self._mask_rules.reads_mask else ()


def would_count(loss: ForeignLoss, batch: Reading) -> str:
    """The start of the error for a loss that would take masked rows into its means."""
    if batch.valid.is_per_agent(batch.data):
        return (
            f"{title(loss)} would count masked agents, since it can only skip whole steps. Make "
            "the agents a batch dimension, or give it a mask for each step."
        )
    return f'{title(loss)} would count the rows of fill={loss.fill!r}. Pass fill="skip".'


def _is_group(value: Any) -> bool:
    return value is None or isinstance(value, getattr(torch.distributed, "ProcessGroup", ()))


def _names_group(cls: type) -> bool:
    """Whether a constructor that `ForeignLoss` calls has such an argument."""
    return "group" in keywords(cls.__mro__[cls.__mro__.index(BatchModule) + 1 :])


def _masked_class(loss: type, reads_mask: bool) -> type:
    is_covered = issubclass(loss, ForeignLoss)
    if issubclass(loss, BatchModule) and not is_covered:
        raise TypeError(
            f'{loss.__name__} masks for itself, so it needs no `masked`. With fill="skip", that '
            "covers the methods of a subclass too."
        )
    if not is_covered and (taken := _private_names(ForeignLoss) & _private_names(loss)):
        raise TypeError(
            f"`masked` needs the names {sorted(taken)}. Rename those in {loss.__name__}."
        )
    namespace = {name: getattr(loss, name) for name in ("__module__", "__qualname__", "__doc__")}
    rules = getattr(loss, "_mask_rules", ForeignLoss._mask_rules)
    namespace["_mask_rules"] = replace(rules, reads_mask=reads_mask)
    # Our properties would hide these.
    if isinstance(key := getattr(loss, "loss_mask_key", None), str | tuple | list):
        namespace["_loss_mask_key"] = key
    if not is_covered and hasattr(loss, "group"):
        namespace["group"] = inspect.getattr_static(loss, "group")
    bases = (loss,) if is_covered else (ForeignLoss, loss)
    return show_arguments(types.new_class(loss.__name__, bases, {}, lambda x: x.update(namespace)))


def _private_names(cls: type) -> set[str]:
    """Those of its own that a class adds to `LossModule`."""
    own = [base for base in cls.__mro__ if base not in LossModule.__mro__]
    names = {name for base in own for name in vars(base) if name[0] == "_" != name[1:2]}
    return names - set(dir(LossModule)) - {"_in_keys"}


class _Options(ForeignLoss, LossModule):
    """Holds those of a masked function."""


def _masked_function(
    function: Callable[..., Any], reads_mask: bool, options: dict[str, Any]
) -> Callable[..., Any]:
    name = getattr(function, "__name__", "The function")
    rules = replace(ForeignLoss._mask_rules, reads_mask=reads_mask, function=name)
    parameters = inspect.signature(function).parameters.values()
    takes_group = not any(x.name == "group" or x.kind is x.VAR_KEYWORD for x in parameters)

    def holder(**given: Any) -> _Options:
        module = _Options(**options | given)
        module._mask_rules = rules
        return module

    usual = holder()

    @functools.wraps(function, updated=())
    def covered(*args: Any, **kwargs: Any) -> Any:
        given = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
        if takes_group and "group" in kwargs and _is_group(kwargs["group"]):
            given["group"] = kwargs.pop("group")
        return call(holder(**given) if given else usual, function, args, kwargs)

    return covered
