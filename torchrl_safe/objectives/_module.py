"""What our losses and estimators add to TorchRL's constructors: a validity mask and a group."""

from __future__ import annotations

import inspect
from typing import Any

import torchrl
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import NestedKey

from ..functional._distributed import Group
from ._validity import Validity, path, require

AUTO_KEYS = (("collector", "mask"), "shifted_valid")


class _Shared:
    """Holds a process group, which cannot be copied."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> _Shared:
        return self


class MaskedModule(TensorDictModuleBase):
    """Comes before a TorchRL class in the bases, and passes every other argument on to it."""

    def __init__(
        self,
        *args: Any,
        loss_mask_key: NestedKey | None = "auto",
        group: Group = None,
        **kwargs: Any,
    ) -> None:
        _refuse_unknown(type(self), kwargs)
        super().__init__(*args, **kwargs)
        self.group = group
        self.loss_mask_key = loss_mask_key

    # TorchRL's constructors run before ours has set these.
    _ranks = _Shared(None)
    _loss_mask_key: NestedKey | None = "auto"

    @property
    def group(self) -> Group:
        """The process group, which a deep copy of this module shares."""
        return self._ranks.group

    @group.setter
    def group(self, group: Group) -> None:
        self._ranks = _Shared(group)

    @property
    def loss_mask_key(self) -> NestedKey | None:
        """The key of the validity mask, `"auto"` for TorchRL's usual ones, or None for no mask."""
        return self._loss_mask_key

    @loss_mask_key.setter
    def loss_mask_key(self, key: NestedKey | None) -> None:
        if key is not None and not isinstance(key, NestedKey):
            raise ValueError(
                f"`loss_mask_key` must be 'auto', None, a string or a tuple of strings, "
                f"found {key!r}."
            )
        self._loss_mask_key = key

    @property
    def in_keys(self) -> list[NestedKey]:
        keys, mask_key = list(self._torchrl_in_keys()), self._loss_mask_key
        if mask_key in (None, "auto") or path(mask_key) in [path(key) for key in keys]:
            return keys
        return [*keys, mask_key]

    @in_keys.setter
    def in_keys(self, keys: list[NestedKey]) -> None:
        self._in_keys = keys

    def _torchrl_in_keys(self) -> list[NestedKey]:
        """The keys besides the mask's. torch.compile cannot follow `super().in_keys`."""
        raise NotImplementedError

    def _validity(self, data: TensorDictBase) -> Validity:
        valid, key = Validity(None, self.group), self._loss_mask_key
        if key == "auto":
            for usual in AUTO_KEYS:
                if data.get(usual, None) is not None:
                    valid = valid.within_entry(data, usual)
        elif key is not None:
            require(data, key, "loss_mask_key", "Add it, or set loss_mask_key to 'auto' or None.")
            valid = valid.within_entry(data, key)
        return valid


def _refuse_unknown(cls: type, options: dict[str, Any]) -> None:
    """TorchRL's PPO losses take any keyword, and drop those that they do not know."""
    known = {
        name
        for base in cls.__mro__
        if "__init__" in vars(base)
        for name, parameter in inspect.signature(vars(base)["__init__"]).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    } - {"self"}
    if unknown := sorted(options.keys() - known):
        raise TypeError(
            f"{cls.__name__} has no argument {unknown} under TorchRL {torchrl.__version__}. "
            f"It accepts {sorted(known)}."
        )
