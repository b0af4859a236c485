"""What `check_masks` returns, as text and as a picture."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict.utils import NestedKey, unravel_key
from torch import Tensor

from ...masking._entries import Key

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


Verdict = Finding | str | None  # a check's: what it found, or what it needs, or all is well


def finding(key: Key, where: Tensor, text: str, least: int = 1, is_sure: bool = False) -> Verdict:
    """None under `least` positions. `text` follows the key, and has `{}` for their count."""
    if (number := int(where.count_nonzero())) < least:
        return None
    first = torch.unravel_index(where.flatten().view(torch.uint8).argmax(), where.shape)
    places = f"{number:,} position{'s, first' if number > 1 else ','} at {list(map(int, first))}"
    return Finding(unravel_key(key), is_sure, f"{quoted(key)} {text.replace('{}', places)}", where)


def quoted(key: NestedKey) -> str:
    return repr(unravel_key(key))


@dataclass(repr=False)
class MaskReport:
    """What `check_masks` found. Print it, or `plot()` it.

    Attributes:
        findings: Each has the `key` of an entry, a `message`, and `is_certain`, which speaks of the
            symptom alone: it is False if sound data could show that too.
        unjudged: The checks that could not run, each with what it needs.
    """

    findings: list[Finding]
    unjudged: list[str]
    _table: list[tuple[str, str, str, str]]
    _layers: dict[str, Tensor]  # [rows, time] for each of the picture's colours and markers
    _verdict: str = ""

    def __repr__(self) -> str:
        rows = [("Mask", "Kind", "Keeps", "Read by"), *self._table] if self._table else []
        width = max((len(row[0]) for row in rows), default=0)
        lines = [f"{key:{width}}  {kind:7}  {share:>6}  {by}" for key, kind, share, by in rows]
        notes = [*map(str, self.findings), *[f"Not judged: {note}" for note in self.unjudged]]
        wrapped = [textwrap.fill(note, 88, subsequent_indent="  ") for note in notes]
        return "\n".join([*lines, "", *wrapped, self._verdict]).strip()

    def plot(self, axes: Any = None) -> Any:
        """Draw the batch as rows by time, on `axes` if given, and return matplotlib's figure.

        A large batch is cut to the 48 rows and 256 steps around the first finding.
        """
        from matplotlib import colors, patches, pyplot

        if not self._layers:
            raise ValueError("There is nothing to plot: the batch has no steps that could be read.")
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
        axes.locator_params(integer=True, min_n_ticks=1)
        return axes.figure
