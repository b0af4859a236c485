"""Redraw the tables and plots of docs/benchmarks.md, and the picture of docs/batches.md."""

import io
import re
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from common.children import run_script
from reports import batch_picture, curve_report, gpu_report, smax_report, twin_report
from training.comparisons import COMPARISONS, TWINS
from training.results import HOME

PAGE = Path(__file__).resolve().parents[2] / "docs" / "benchmarks.md"


@dataclass
class Settings:
    results: Path = HOME
    """The folder that holds cpu/ and cuda/."""
    page: Path = PAGE
    """The plots go beside it."""


def main(settings: Settings) -> int:
    cpu, beside = settings.results / "cpu", settings.page.with_name
    reports = {
        "twins": partial(twin_report.report, cpu, TWINS, beside("twin_runs.png")),
        "curves": partial(curve_report.report, cpu, COMPARISONS, beside("return_curves.png")),
        "smax": partial(smax_report.report, cpu / "smax", beside("smax.png")),
        "gpu": partial(gpu_report.report, settings.results / "cuda"),
    }
    text = settings.page.read_text("utf-8")
    for name, report in reports.items():
        start, end = f"<!-- drawn: {name} -->", "<!-- end -->"
        block = re.search(f"{start}(.*?){end}", text, re.DOTALL)
        if block is None:
            raise ValueError(f"{settings.page} needs the lines {start} and {end}.")
        with redirect_stdout(io.StringIO()) as drawn:
            report()
        text = f"{text[: block.start(1)]}\n\n{drawn.getvalue().strip()}\n\n{text[block.end(1) :]}"
    settings.page.write_text(text, "utf-8")
    batch_picture.draw(beside("batches.png"))
    return 0


if __name__ == "__main__":
    run_script(main, Settings)
