"""What a class says of itself, for a call of its terms to go by."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from tensordict import TensorDictBase

from ._entries import Key
from ._reading import Reading


@dataclass(frozen=True)
class Rules:
    """A class keeps these in `_mask_rules`. An output goes by its key, or its place in a tuple."""

    # Whether the code is written as if there were no padding. Ours masks for itself.
    is_foreign: bool = False
    # Whether foreign code is a user's, which may read any entry. TorchRL's reads no other mask.
    is_users: bool = False
    # Whether foreign code takes each of its means under ("collector", "mask").
    reads_mask: bool = False
    # Whether a terminal next state is only there to be bootstrapped from.
    bootstraps: bool = True
    # Whether foreign code reduces over the ranks of `group` itself.
    pools: bool = False
    # Whether it reads tokens, which have a "mask" of their own and cannot be skipped.
    has_tokens: bool = False
    # The name of a masked function, whose networks are out of sight.
    function: str | None = None
    # The outputs whose first dimension runs over an ensemble, and whose second over the rows.
    ensemble_outputs: tuple[str, ...] = ()
    # The outputs that have no rows, even if they happen to be as long.
    rowless_outputs: tuple[str | int, ...] = ()


class Owner(Protocol):
    """A loss or an estimator, as a call of one of its terms sees it. `BatchModule` is one."""

    _mask_rules: Rules

    @property
    def fill(self) -> str | None: ...

    def _mask_keys(self, data: TensorDictBase) -> list[Key]: ...

    def _reading(self, data: TensorDictBase, time_dim: int | None = None) -> Reading: ...

    def _fill_for(self, batch: Reading) -> str: ...

    def _check_can_skip(self, data: TensorDictBase) -> None: ...

    def _hand_over_mask(self, batch: Reading, is_empty: bool) -> None: ...


def title(module: Owner) -> str:
    """What an error calls it."""
    return module._mask_rules.function or type(module).__name__


def refuse_to_skip(option: str, value: object) -> ValueError:
    """The error for an option that a flat batch of the rows that count cannot serve."""
    return ValueError(
        f'`{option}={value!r}` needs the shape of the batch, which fill="skip" flattens. '
        'Pass fill="zeros" or "copy", or do without that option.'
    )
