"""What a class says of itself, for `terms.run` to go by."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...functional._checks import warn_unless_among


@dataclass(frozen=True)
class Rules:
    """A class keeps these in `_mask_rules`. An output goes by its key, or its place in a tuple."""

    # Whether the code is written as if there were no padding. Ours masks for itself.
    is_foreign: bool = False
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
    # The arguments besides the batch that have a value for each row.
    row_arguments: tuple[str, ...] = ("next_value", "log_prob")
    # The outputs whose first dimension runs over an ensemble, and whose second over the rows.
    ensemble_outputs: tuple[str, ...] = ()
    # The outputs that have no rows, even if they happen to be as long.
    rowless_outputs: tuple[str | int, ...] = ()
    # For a loss of TorchRL's: the first version that takes each mean under its mask, whether it
    # takes priority weights before that, and whether its estimator is denied "steps_to_next_obs".
    masks_since: tuple[int, int] = (0, 14)
    takes_weights: bool = False
    drops_steps: bool = False


def title(module: Any) -> str:
    return module._mask_rules.function or type(module).__name__


def warn_once(module: Any, topic: str, message: str) -> None:
    warn_unless_among(module._guessed, topic, message)


def refuse_to_skip(option: str, value: object) -> ValueError:
    return ValueError(
        f'`{option}={value!r}` needs the shape of the batch, which fill="skip" flattens. '
        'Pass fill="zeros" or "copy", or do without that option.'
    )
