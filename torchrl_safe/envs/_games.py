"""Games that are Python objects, one for each copy, and that are stepped in a loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ._batch import Batch


class Games(Batch):
    """Holds the copies in `games`."""

    def _build(self, make: Callable[[], Any], kinds: tuple[type, ...]) -> None:
        if not callable(make):
            raise TypeError(
                f"`make` must be a function that builds a new game at each call, found {make!r}."
            )
        self.games = [make() for _ in range(self.batch_size[0])]
        if not isinstance(self.games[0], kinds):
            wanted = " or ".join(f"{kind.__module__}.{kind.__name__}" for kind in kinds)
            raise TypeError(f"`make` must return a {wanted}, found {type(self.games[0])}.")
        if len({id(game.unwrapped) for game in self.games}) < len(self.games):
            raise ValueError("`make` returned the same game twice. It must build a new one.")

    def _set_seed(self, seed: int | None) -> None:
        super()._set_seed(seed)
        self._streams = self._random.spawn(len(self.games))

    def _next_seed(self, copy: int) -> int:
        return int(self._streams[copy].integers(2**31))

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close every copy of the game."""
        for game in self.games:
            game.close()
        super().close(raise_if_closed=raise_if_closed)
