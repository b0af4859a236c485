"""Plot the evaluations of a BenchMARL sweep: each algorithm's mean over seeds, and their range."""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import tyro
from benchmarl.eval_results import get_raw_dict_from_multirun_folder
from matplotlib.figure import Figure


def returns_by_frame(seeds: dict[str, dict]) -> dict[int, list[float]]:
    """Each seed's mean return at each evaluation."""
    returns = defaultdict(list)
    for run in seeds.values():
        for name, step in run.items():
            if name.startswith("step_"):
                returns[step["step_count"]].append(fmean(step["return"]))
    return dict(sorted(returns.items()))


def main(folder: Path, /) -> None:
    """Write FOLDER/returns.png, with a panel for each task, and print the final returns."""
    tasks = {
        f"{suite}/{task}": algorithms
        for suite, results in get_raw_dict_from_multirun_folder(str(folder)).items()
        for task, algorithms in results.items()
    }
    if not tasks:
        sys.exit(f"{folder} holds no results. Name the folder of a sweep that has evaluated.")
    figure = Figure((6 * len(tasks), 4), layout="tight")
    for axes, task in zip(figure.subplots(1, len(tasks), squeeze=False)[0], tasks, strict=True):
        for algorithm, seeds in sorted(tasks[task].items()):
            returns = returns_by_frame(seeds)
            mean, low, high = ([of(x) for x in returns.values()] for of in (fmean, min, max))
            (line,) = axes.plot(list(returns), mean, label=algorithm)
            axes.fill_between(list(returns), low, high, color=line.get_color(), alpha=0.2)
            spread = f"{low[-1]:.2f} to {high[-1]:.2f} over {len(returns[max(returns)])} seeds"
            print(f"{task}, {algorithm}: {mean[-1]:.2f} ({spread})")
        axes.set(title=task, xlabel="frames", ylabel="evaluation return")
        axes.legend()
    figure.savefig(folder / "returns.png")
    print(f"the plot is {folder / 'returns.png'}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
