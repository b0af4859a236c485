"""Evaluate a checkpoint and print the result, which is stored if the run has none at its frames."""

from statistics import fmean

from ._commands import reopened

if __name__ == "__main__":
    experiment = reopened(__doc__)
    experiment.evaluate()
    for metric, episodes in experiment.logger.latest.items():
        print(f"{metric}: {fmean(episodes):.4g}")
    experiment.close()
