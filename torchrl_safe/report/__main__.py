"""Summarise the runs in a folder: print a table, and write summary.csv and plots beside them."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from . import ResultError, read_runs, replacing

try:
    from ._summary import ALL, as_csv, as_table, printable, summarise
    from .plots import draw_report
except ModuleNotFoundError as error:
    sys.exit(f"{error}. The report needs torchrl_safe's [report] extra: install that.")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m torchrl_safe.report", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds result files, at any depth")
    try:
        _report(parser.parse_args(arguments).folder)
    except (ResultError, OSError) as error:
        sys.exit("\n".join(map(printable, str(error).split("\n"))))


def _report(folder: Path) -> None:
    runs, left_out = read_runs(folder)
    rows, remarks = summarise(runs)
    for note in left_out + remarks:
        print(printable(note), file=sys.stderr)
    if not runs:
        raise ResultError(f"{folder} holds no finished run. Name the folder of a sweep that has.")
    print(as_table(rows))
    print(f"\nIQMs, with 95% intervals. In the rows of `{ALL}`, each task is scaled from 0 to 1.")
    summary = folder / "summary.csv"
    with replacing(summary) as file:
        file.write(as_csv(rows).encode())
    written = [summary, *draw_report(runs, rows, folder)]
    print(f"Wrote {', '.join(path.name for path in written)} in {folder}.")


if __name__ == "__main__":
    main()
