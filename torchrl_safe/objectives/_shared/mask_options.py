"""What our losses and estimators add to TorchRL's constructors: a mask, and how to apply it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import NestedKey

from ...data._keys import Key, listed, path, require
from ...data._ownership import Ownership
from ...data._teams import Team
from ...data._time import AUTO_MASKS, VALID, time_dim_of
from ...data._validity import Validity
from ...functional._checks import check_choice
from ...functional._distributed import Group, SharedGroup
from .frames import Frame, frame_of, running
from .rules import Rules, title, warn_once
from .signatures import refuse_unknown
from .terms import cover

Fill: TypeAlias = Literal["zeros", "copy", "skip"]
MaskKey: TypeAlias = NestedKey | list[NestedKey] | None
_Shared = SharedGroup  # its name in the pickles of earlier releases


class MaskOptions(TensorDictModuleBase):
    """Comes before a TorchRL class in the bases, and passes every other argument on to it."""

    # TorchRL's constructors run before ours has set these, and older pickles lack some.
    _loss_mask_key: MaskKey = "auto"
    _fill: str | None = "zeros"  # None if the user has not chosen
    _agent_keys: list[NestedKey] | None = None
    _ranks: SharedGroup | None = None
    _guessed: list[Key] = []  # noqa: RUF012 - what it has warned of; each instance gets its own
    _mask_rules = Rules()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # tensordict makes a class's own list selectable when that class is first built.
        if isinstance(cls.out_keys, list):
            cls.out_keys = list(cls.out_keys)
        later = cls.__mro__[cls.__mro__.index(MaskOptions) :][1:]
        cls._inherited_in_keys = next(vars(b)["in_keys"] for b in later if "in_keys" in vars(b))
        ours = [base for base in cls.__mro__ if issubclass(base, MaskOptions)]
        for name in dir(cls):
            home = next(base for base in cls.__mro__ if name in vars(base))
            # A base of ours has covered its own. Where we compute, a mixin may only override.
            is_term = cls._mask_rules.is_foreign or any(name in vars(base) for base in ours)
            is_new = not (issubclass(home, MaskOptions) or issubclass(MaskOptions, home))
            if home is cls or (is_new and is_term):
                cover(cls, name, vars(home)[name])

    def __init__(
        self,
        *args: Any,
        loss_mask_key: MaskKey = "auto",
        fill: Fill = "zeros",
        group: Group = None,
        agent_keys: list[NestedKey] | None = None,
        **kwargs: Any,
    ) -> None:
        refuse_unknown(type(self), kwargs)
        super().__init__(*args, **kwargs)
        self._guessed = []
        self.loss_mask_key = loss_mask_key
        self.fill = fill
        self.group = group
        self.agent_keys = agent_keys

    @property
    def loss_mask_key(self) -> MaskKey:
        """The validity mask: a key, `"auto"` for TorchRL's usual ones, a list of those, or None."""
        return self._loss_mask_key

    @loss_mask_key.setter
    def loss_mask_key(self, key: MaskKey) -> None:
        if not all(isinstance(each, NestedKey) for each in listed(key)):
            raise ValueError(
                f"`loss_mask_key` must be 'auto', None, a string, a tuple of strings or a list of "
                f"such keys; found {key!r}."
            )
        self._loss_mask_key = key

    @property
    def fill(self) -> str:
        """What the networks get for a masked row: `"zeros"`, a `"copy"` of another, or `"skip"`."""
        return self._fill or self._default_fill()

    @fill.setter
    def fill(self, fill: str) -> None:
        fills = ("zeros", "copy") if self._mask_rules.has_tokens else ("zeros", "copy", "skip")
        check_choice("fill", fill, fills)
        self._fill = fill

    @property
    def agent_keys(self) -> list[NestedKey] | None:
        """The entries and nested tensordicts that have a part for each agent."""
        return self._agent_keys

    @agent_keys.setter
    def agent_keys(self, keys: list[NestedKey] | None) -> None:
        is_list = isinstance(keys, list) and all(isinstance(key, NestedKey) for key in keys)
        if keys is not None and not is_list:
            raise ValueError(
                f"`agent_keys` must be None or a list of keys, such as ['agents'] or "
                f"[('team', 'observation')]; found {keys!r}."
            )
        self._agent_keys = keys

    @property
    def group(self) -> Group:
        """The process group, which a deep copy of this module shares."""
        return None if self._ranks is None else self._ranks.group

    @group.setter
    def group(self, group: Group) -> None:
        self._ranks = None if group is None else SharedGroup(group)

    @property
    def in_keys(self) -> list[NestedKey]:
        keys = list(self._data_keys())
        frame = running(self)  # whose masks must survive a `select` of these keys
        handed = [] if frame is None or frame.module is not self else frame.handed_masks()
        for key in [*self._named_mask_keys(), *_next_mask_keys(self), *handed]:
            if path(key) not in [path(known) for known in keys]:
                keys.append(key)
        return keys

    @in_keys.setter
    def in_keys(self, keys: list[NestedKey]) -> None:
        self._in_keys = keys

    def _data_keys(self) -> list[NestedKey]:
        """The keys besides the masks'. torch.compile cannot follow `super().in_keys`."""
        return self._inherited_in_keys

    def _default_fill(self) -> str:
        return "skip"

    def _check_can_skip(self, data: TensorDictBase) -> None:
        """Refuse an option that needs the batch's shape."""

    def _named_mask_keys(self) -> list[NestedKey]:
        return [key for key in listed(self._loss_mask_key) if key != "auto"]

    def _mask_keys(self, data: TensorDictBase) -> list[NestedKey]:
        usual = AUTO_MASKS if "auto" in listed(self._loss_mask_key) else ()
        return [key for key in usual if data.get(key, None) is not None] + self._named_mask_keys()

    def _validity(self, data: TensorDictBase) -> Validity:
        """The positions of `data` that count."""
        keys, frame = self._mask_keys(data), frame_of(self, data)
        if frame is not None:
            valid, keys = frame.valid, frame.news(data, keys)
        else:
            group = None if self._ranks is None else self._ranks.group
            fill = "copy" if self.fill == "copy" else "zeros"
            valid = Validity(group=group, fill=fill, owners=_ownership(self, data))
            valid.team = _team(self, data)
            if (outer := running(self)) is not None and outer.shape == data.shape:
                valid, keys = _from_caller(self, outer, data, valid, keys)
            if not keys:
                _warn_of_a_mask_that_is_not_read(self, data)
        for key in keys:
            if data.get(key, None) is None:
                _object_to_missing(self, data, key)
            else:
                valid = valid.within_entry(data, key)
        return valid


def _from_caller(
    module: MaskOptions, outer: Frame, data: TensorDictBase, valid: Validity, keys: list[NestedKey]
) -> tuple[Validity, list[NestedKey]]:
    """For a batch that a term may have made from its own, with or without the masks."""
    kept = [key for key in keys if data.get(key, None) is not None]
    if outer.module is not module:  # its estimator, for which TQC builds a batch
        return valid, kept
    if module._named_mask_keys() and VALID in outer.handed_masks() and VALID in data:
        return valid, [*kept, VALID]
    if kept or outer.valid.keep is None:
        return valid, keys
    found = f"A term of {title(module)} got a batch of its caller's size without the mask."
    cure = "Keep the mask in it, or give it one that is all True."
    warn_once(module, "copy", f"{found} Unless it is a copy, all its rows count. {cure}")
    return replace(valid, owners=outer.valid.owners).within(outer.keep_in(data)), []


def _object_to_missing(module: MaskOptions, data: TensorDictBase, key: NestedKey) -> None:
    """One term may give another a batch of its own making, which need not have the mask."""
    cure = "Add it, set loss_mask_key to 'auto' or None, or put @unmasked on the method."
    if running(module) is None:
        require(data, key, "loss_mask_key", cure)
    found = f"A term got a batch without the `loss_mask_key` {key!r}, so all its rows count."
    warn_once(module, "loss_mask_key", f"{found} {cure}")


def _warn_of_a_mask_that_is_not_read(module: MaskOptions, data: TensorDictBase) -> None:
    if module.loss_mask_key == "auto" and not module._mask_rules.has_tokens:
        mask = data.get("mask", None)
        if isinstance(mask, torch.Tensor) and (mask.dtype, mask.shape) == (torch.bool, data.shape):
            warn_once(
                module,
                "mask",
                f"{title(module)} does not read the entry 'mask', so every step counts. If that "
                'marks the padding, pass loss_mask_key="mask", or else loss_mask_key=None.',
            )


def _bootstrapper(module: MaskOptions) -> Any:
    return getattr(module, "_value_estimator", None) or module


def _next_mask_keys(module: MaskOptions) -> list[Key]:
    """Where a team's return reads who has left."""
    if not getattr(_bootstrapper(module), "_cooperative", None):
        return []
    return [path("next", key) for key in module._named_mask_keys() if key not in AUTO_MASKS]


def _team(module: MaskOptions, data: TensorDictBase) -> Team | None:
    estimator = _bootstrapper(module)
    if not getattr(estimator, "_cooperative", None):
        return None
    # For a one-step target, a flat batch may be a replay sample. A shuffle even keeps its name.
    has_next_mask = any(data.get(key, None) is not None for key in _next_mask_keys(module))
    is_sequence = data.batch_dims > 1 or ("time" in data.names and not has_next_mask)
    is_sequence |= getattr(estimator, "_sums_over_time", False)
    time_dim = time_dim_of(data, None, estimator) if is_sequence else None
    return Team(_next_mask_keys(module), time_dim)


def _ownership(module: MaskOptions, data: TensorDictBase) -> Ownership:
    if module._agent_keys is None:
        return Ownership(guessed=module._guessed)
    for key in module._agent_keys:
        if data.get(path("next", key), None) is None and running(module) is None:
            require(data, key, "agent_keys", "List only entries that the data has.")
    return Ownership(tuple(path(key) for key in module._agent_keys))
