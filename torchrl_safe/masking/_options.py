"""What our losses and estimators add to TorchRL's: a mask, and how to apply it."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import NestedKey
from torchrl.objectives import LossModule, ValueEstimators

from ..functional._checks import check_choice
from ..functional._distributed import Group, SharedGroup
from ._calls import caller_of, cover, has_batch_norm, networks_in
from ._entries import Key, listed, path, require
from ._inputs import samplers
from ._reading import PREPARED, SHIFTED, VALID, MaskKey, Reading, groups_of, mask_keys
from ._rules import Rules, title
from ._signatures import refuse_unknown
from ._validity import Owners, Validity

Fill: TypeAlias = Literal["zeros", "copy", "skip"] | None


class BatchModule(TensorDictModuleBase):
    """A module that reads batches under a mask.

    It comes before a TorchRL class in the bases, and passes every other argument on to that. Each
    public method of a subclass becomes a term, whose calls go through `_calls.call`.
    """

    # TorchRL's constructors run before ours has set these, and older pickles lack some.
    _loss_mask_key: MaskKey = "auto"
    _fill: str | None = None
    _agent_keys: list[NestedKey] | None = None
    _ranks: SharedGroup | None = None
    _cooperative: bool | None = None  # an estimator's
    _mask_rules = Rules()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # tensordict makes a class's own list selectable when that class is first built.
        if isinstance(cls.out_keys, list):
            cls.out_keys = list(cls.out_keys)
        later = cls.__mro__[cls.__mro__.index(BatchModule) :][1:]
        cls._inherited_in_keys = next(vars(b)["in_keys"] for b in later if "in_keys" in vars(b))
        ours = [base for base in cls.__mro__ if issubclass(base, BatchModule)]
        for name in dir(cls):
            home = next(base for base in cls.__mro__ if name in vars(base))
            # A base of ours has covered its own. Where we compute, a mixin may only override.
            is_term = cls._mask_rules.is_foreign or any(name in vars(base) for base in ours)
            is_new = not (issubclass(home, BatchModule) or issubclass(BatchModule, home))
            is_plumbing = name != "forward" and hasattr(LossModule, name)
            if (home is cls or (is_new and is_term)) and not is_plumbing:
                cover(cls, name, vars(home)[name])

    def __init__(
        self,
        *args: Any,
        loss_mask_key: MaskKey = "auto",
        fill: Fill = None,
        group: Group = None,
        agent_keys: list[NestedKey] | None = None,
        **kwargs: Any,
    ) -> None:
        refuse_unknown(type(self), kwargs)
        super().__init__(*args, **kwargs)
        self.loss_mask_key = loss_mask_key
        self.fill = fill
        self.group = group
        self.agent_keys = agent_keys

    @property
    def loss_mask_key(self) -> MaskKey:
        """The validity mask: `"auto"` for the usual ones, a key, a list of keys, or None."""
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
    def fill(self) -> str | None:
        """What the networks get for a masked row. None takes one that is exact for each batch."""
        return self._fill

    @fill.setter
    def fill(self, fill: str | None) -> None:
        fills = ("zeros", "copy") if self._mask_rules.has_tokens else ("zeros", "copy", "skip")
        if fill is not None or self._mask_rules.has_tokens:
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
        """TorchRL's, and the masks that `loss_mask_key` names."""
        keys, masks = list(self._data_keys()), self._named_mask_keys()
        if getattr(_estimator_of(self), "_cooperative", None):  # which reads who has left
            masks += [path("next", key) for key in masks if path(key) not in (VALID, SHIFTED)]
        for key in masks:
            if path(key) not in [path(known) for known in keys]:
                keys.append(key)
        return keys

    @in_keys.setter
    def in_keys(self, keys: list[NestedKey]) -> None:
        self._in_keys = keys

    def _data_keys(self) -> list[NestedKey]:
        """The keys besides the masks'. torch.compile cannot follow `super().in_keys`."""
        return self._inherited_in_keys

    def _named_mask_keys(self) -> list[NestedKey]:
        return [key for key in listed(self._loss_mask_key) if key != "auto"]

    def _mask_groups(self, data: TensorDictBase) -> list[Key]:
        """The groups whose `"mask"` says who is alive."""
        return groups_of(self.tensor_keys)

    def _mask_keys(self, data: TensorDictBase) -> list[Key]:
        """The validity masks that hold in `data`, and the named ones even if it lacks them."""
        groups = None if self._mask_rules.has_tokens else self._mask_groups(data)
        keys = mask_keys(data, self._loss_mask_key, groups)
        usual = [key for key in keys if key[-1] == "mask" and key != VALID]
        if usual and "auto" in listed(self._loss_mask_key):
            keys = [key for key in keys if key not in usual or not _is_the_policys(self, key)]
        # What the loss's own estimator has dropped is masked, whatever was named.
        is_dropped = SHIFTED not in keys and data.get(SHIFTED[0], None) is not None
        return keys + [SHIFTED] * (is_dropped and getattr(_estimator_of(self), "shifted", False))

    def _reading(self, data: TensorDictBase, time_dim: int | None = None) -> Reading:
        """`data`, read under this module's masks and its estimator's keys."""
        masks, estimator = self._mask_keys(data), _estimator_of(self)
        named = [path(key) for key in self._named_mask_keys()]
        listed_keys = self._agent_keys and tuple(map(path, self._agent_keys))
        if named or listed_keys:
            masks = _those_at_hand(self, data, masks)
        owners = Owners(None if self._agent_keys is None else tuple(listed_keys or ()))
        group = None if self._ranks is None else self._ranks.group
        start = Validity(None, None, group, "zeros", owners)
        batch = Reading.of(data, masks, self.tensor_keys, named=named, start=start)
        batch.keys = estimator.tensor_keys
        batch.cooperative = estimator._cooperative if isinstance(estimator, BatchModule) else None
        batch.time = vars(estimator).get("time_dim") if time_dim is None else time_dim
        batch.is_ordered = _sums_over_time(estimator)
        is_for_steps = batch.valid.keep is not None and not batch.valid.is_per_agent(data)
        if self._fill == "copy" or (is_for_steps and self._fill != "zeros"):
            batch.valid.fill = "copy"
        return batch

    def _validity(self, data: TensorDictBase) -> Validity:
        """The steps or agents of `data` that count."""
        return self._reading(data).valid

    def _fill_for(self, batch: Reading) -> str:
        """The fill that was chosen, or else one that is exact for this batch, which has a mask."""
        is_per_agent = batch.valid.is_per_agent(batch.data)
        if self._fill is not None:
            return self._fill
        is_flat = self._mask_rules.is_foreign and batch.data.batch_dims <= 1
        if has_batch_norm(self) or (is_flat and self._can_skip()):
            return "skip"
        if self._takes_own_means() or is_per_agent:
            return batch.valid.fill
        raise ValueError(
            f"{title(self)} can only leave masked rows out by flattening this batch, of size "
            f"{list(batch.data.batch_size)}, which is wrong for a network that attends along time. "
            f'Pass fill="skip" if yours does not. A loss of your own may instead take each mean '
            f"under {VALID}, and say so with reads_mask=True."
        )

    def _takes_own_means(self) -> bool:
        """Whether its results are exact with masked rows in the batch."""
        return not self._mask_rules.is_foreign or self._mask_rules.reads_mask

    def _can_skip(self) -> bool:
        """Whether skipping may be its default."""
        return True

    def _check_can_skip(self, data: TensorDictBase) -> None:
        """Refuse an option that needs the batch's shape."""

    def _hand_over_mask(self, batch: Reading, is_empty: bool) -> None:
        """Write what foreign code needs to reduce under the mask into the batch, or refuse."""


def _estimator_of(module: BatchModule) -> Any:
    """A loss's estimator if it has built one, or else the module itself."""
    estimator = module._value_estimator if isinstance(module, LossModule) else None
    return module if estimator is None else estimator


def _is_the_policys(module: BatchModule, key: Key) -> bool:
    """An entry called "mask" that an actor gives to its distribution switches a head off."""
    actors = [x for x in networks_in(module) if key in map(path, [*x.in_keys, *x.out_keys])]
    is_argument = any(key in map(path, x.in_keys) for actor in actors for x in samplers(actor))
    return is_argument and key not in map(path, module._named_mask_keys())


def _sums_over_time(estimator: Any) -> bool:
    """Such a one needs its steps in order, so a flat batch that it gets is no shuffled sample."""
    if isinstance(estimator, LossModule):
        return estimator.default_value_estimator not in (None, ValueEstimators.TD0)
    return getattr(estimator, "_sums_over_time", True)


def _those_at_hand(module: BatchModule, data: TensorDictBase, masks: list[Key]) -> list[Key]:
    """Refuse a named entry that is missing, unless a term has made `data` from prepared rows."""
    outer = caller_of(module)
    is_inner = outer is not None and (outer.rows is not None or outer.module is not module)
    if is_inner or data.get(PREPARED, None) is not None:
        return [key for key in masks if data.get(key, None) is not None]
    for key in module._named_mask_keys():
        cure = "Add it, set loss_mask_key to 'auto' or None, or put @unmasked on the method."
        if isinstance(require(data, key, "loss_mask_key", cure), TensorDictBase):
            break  # the reader says more: a list may have been meant as one nested key
    for key in module._agent_keys or ():
        if data.get(path("next", key), None) is None:
            require(data, key, "agent_keys", "List only entries that the data has.")
    return masks
