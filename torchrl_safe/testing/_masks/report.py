"""What `check_masks` returns, as text and as a picture."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from typing import Any

from tensordict.utils import NestedKey
from torch import Tensor

from ...masking._entries import Key
from .batch import Part, quoted

_MOST_ROWS, _MOST_STEPS = 48, 256
_COLOURS = {"masked": "#e4e4e4", "some agents masked": "#c3dcf0", "counts": "#7fb2dc"}
_MARKERS = {"episode's end": ("|", "black"), "death": ("x", "black"), "finding": ("o", "#d62718")}


@dataclass(frozen=True)
class Finding:
    key: NestedKey
    is_certain: bool
    message: str
    where: Tensor | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{'Certain' if self.is_certain else 'Likely'}: {self.message}"


def finding(key: Key, part: Part, where: Tensor, text: str, is_certain: bool = False) -> Finding:
    """`text` follows the entry's name, and has `{}` for how many positions, and the first."""
    number, first = int(where.sum()), where.nonzero()[0].tolist()
    count = f"{number:,} {part.unit}{'s, first' if number > 1 else ','} at {first}"
    message = f"{quoted(key)} {text.replace('{}', count, 1)}"
    return Finding(key[0] if len(key) == 1 else key, is_certain, message, where)


@dataclass(repr=False)
class MaskReport:
    """What `check_masks` found. Print it, or `plot()` it.

    Attributes:
        findings: Each has the `key` of an entry, a `message`, and `is_certain`, which is False
            for a symptom that sound data could show too. Sound data gives an empty list.
        unjudged: What the batch or the loss gave no means to check.
    """

    findings: list[Finding]
    unjudged: list[str]
    _table: list[tuple[str, str, str, str]]
    _layers: dict[str, Tensor]  # [rows, time] for each of the picture's colours and markers

    def __repr__(self) -> str:
        rows = [("Mask", "Kind", "Keeps", "Read by"), *self._table]
        width = max(len(row[0]) for row in rows)
        lines = [f"{key:{width}}  {kind:7}  {share:>6}  {by}" for key, kind, share, by in rows]
        notes = [*map(str, self.findings)] or ["No findings."]
        notes += [f"Not judged: {note}" for note in self.unjudged]
        wrapped = [textwrap.fill(note, 88, subsequent_indent="  ") for note in notes]
        return "\n".join([*(lines if self._table else ["The batch has no mask."]), "", *wrapped])

    def plot(self, axes: Any = None) -> Any:
        """Draw the batch as rows by time, and return matplotlib's figure.

        A large batch is cut to the 48 rows and 256 steps around the first finding.

        Args:
            axes: Where to draw; by default in a new figure.
        """
        from matplotlib import colors, patches, pyplot, ticker

        if not self._layers:
            raise ValueError("There is nothing to plot: the batch has no steps.")
        row, step = [*self._layers["finding"].nonzero()[:1].tolist(), (0, 0)][0]
        top, left = row - row % _MOST_ROWS, step - step % _MOST_STEPS
        shown = {k: x[top:, left:][:_MOST_ROWS, :_MOST_STEPS] for k, x in self._layers.items()}
        rows, steps = shown["counts"].shape
        axes = axes or pyplot.subplots(figsize=(9, 1.7 + rows / 8), layout="constrained")[1]
        grid = 2 * shown["counts"] - shown["some agents masked"].long()
        extent = (left - 0.5, left + steps - 0.5, top + rows - 0.5, top - 0.5)
        palette = colors.ListedColormap(list(_COLOURS.values()))
        axes.imshow(grid, palette, vmin=0, vmax=2, aspect="auto", extent=extent)
        legend = [patches.Patch(color=colour, label=name) for name, colour in _COLOURS.items()]
        for name, (marker, colour) in _MARKERS.items():
            y, x = shown[name].nonzero().T
            legend.append(axes.scatter(x + left, y + top, 24, colour, marker=marker, label=name))
        above = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "frameon": False}
        axes.legend(handles=legend, ncols=6, columnspacing=1, handletextpad=0.3, **above)
        axes.set(xlabel="time", ylabel="row")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1))
        return axes.figure
