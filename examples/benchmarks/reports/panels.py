"""A grid of return curves, as one picture."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure


@contextmanager
def panels(titles: list[str], path: Path) -> Iterator[list[Axes]]:
    """Axes to draw on, one for each title. If there are any, they are then saved."""
    if not titles:
        yield []
        return
    columns = min(3, len(titles))
    rows = -(-len(titles) // columns)
    figure = Figure(figsize=(4.2 * columns, 3.1 * rows), layout="tight")
    yield [
        figure.add_subplot(rows, columns, index, title=title, xlabel="frames", ylabel="return")
        for index, title in enumerate(titles, start=1)
    ]
    for axes in figure.axes:
        axes.locator_params("x", nbins=5)
        axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
