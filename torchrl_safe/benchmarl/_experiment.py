"""BenchMARL's experiment, with results and checkpoints that a kill or a second look cannot harm."""

from __future__ import annotations

import pickle
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from benchmarl.experiment import Experiment
from benchmarl.experiment.logger import Logger
from benchmarl.utils import seed_everything
from tensordict import TensorDictBase
from torch import Tensor

from ..report import ResultError, RunName, add_evaluation, check_archive, lock_run, replacing
from ..report._settings import BENCHMARL, UNFINISHED

# What BenchMARL's config.pkl holds, in order: an experiment's arguments, and its task's config.
_STORED = "task task_config algorithm_config model_config seed config critic_model_config callbacks"


class SafeExperiment(Experiment):
    """BenchMARL's `Experiment`, for any algorithm, which loses no result.

    - An evaluation is added to the run's JSON file, and never replaces one. It also holds each
      episode's length and, if the environment writes `"won"`, the win rate. The run ends with one.
    - A checkpoint holds the optimisers' state, is written whole or not at all, and is refused if
      it is damaged.
    - While the run is open, another process is refused its folder.

    Args:
        folder: An earlier run's folder to go on in. By default it is that of `config.restore_file`,
            or else a new one. The other arguments are BenchMARL's.
    """

    config: Any
    folder_name: Path
    logger: Any

    def __init__(self, *args: Any, folder: Path | None = None, **kwargs: Any) -> None:
        self._folder, self._is_ending = folder, False
        super().__init__(*args, **kwargs)

    @staticmethod
    def reload_from_file(
        restore_file: str | Path, experiment_patch: dict[str, Any] | None = None
    ) -> SafeExperiment:
        """The run as it was at a checkpoint, with the settings that `experiment_patch` changes.

        This unpickles the run's `config.pkl`, so load only runs that you trust.
        """
        checkpoint = Path(restore_file).resolve()
        folder = checkpoint.parent.parent
        check_archive(checkpoint)
        with (folder / BENCHMARL).open("rb") as file:
            try:
                stored = {name: pickle.load(file) for name in _STORED.split()}
            except (pickle.UnpicklingError, EOFError) as error:
                raise ResultError(f"{file.name} is damaged ({error}). Restore it.") from None
        stored["task"].config = stored.pop("task_config")
        changes = {"restore_file": str(checkpoint), "save_folder": None, **(experiment_patch or {})}
        return SafeExperiment(**stored | {"config": replace(stored["config"], **changes)})

    def _setup_name(self) -> None:
        # Now, as BenchMARL does: a callback that is set up may hold what cannot be pickled.
        self._pickled = pickled_settings(**{name: vars(self).get(name) for name in _STORED.split()})
        config, folder = self.config, self._folder
        if folder is None and config.restore_file is not None:
            earlier = Path(config.restore_file).resolve().parent.parent
            folder = Path(config.save_folder or earlier.parent) / earlier.name
        if folder is None:
            super()._setup_name()
            (self.folder_name / UNFINISHED).touch()
        else:
            # BenchMARL would rewrite config.pkl in place, before the folder is ours.
            with tempfile.TemporaryDirectory() as scratch:
                self.config = replace(config, save_folder=scratch, restore_file=None)
                super()._setup_name()
            self.config, self.folder_name, self.name = config, folder, folder.name
            folder.mkdir(exist_ok=True)
        self._lock = lock_run(self.folder_name)

    def _setup_logger(self) -> None:
        super()._setup_logger()
        self.logger = _KeepingLogger(self.logger)

    def _collection_loop(self) -> None:
        with replacing(self.folder_name / BENCHMARL) as file:
            file.write(self._pickled)
        if self.total_frames:  # a resumed run must not replay its first episodes
            seed = (self.seed + self.total_frames) % 2**31
            seed_everything(seed)
            with suppress(NotImplementedError):
                (self.rollout_env if self.config.collect_with_grad else self.collector).set_seed(
                    seed
                )
        self._is_ending = True
        super()._collection_loop()

    def close(self) -> None:
        """Evaluate the final policy, if that is still to do, and give up the folder."""
        is_trained = self.n_iters_performed >= self.config.get_max_n_iters(self.on_policy)
        if is_trained and self._is_ending:
            self._is_ending = False
            if self.config.evaluation and self.logger.evaluated_at != self.total_frames:
                self._evaluation_loop()
                self.logger.commit()
            (self.folder_name / UNFINISHED).unlink(missing_ok=True)
        super().close()
        self._lock.release()

    def state_dict(self) -> dict[str, Any]:
        """BenchMARL's, and each optimiser's state."""
        state = super().state_dict()
        state["optimizers"] = {
            group: {name: optimizer.state_dict()["state"] for name, optimizer in each.items()}
            for group, each in self.optimizers.items()
        }
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It takes BenchMARL's too. The learning rate stays that of this experiment's config."""
        super().load_state_dict(state_dict)
        for group, states in state_dict.get("optimizers", {}).items():
            for name, optimizer in self.optimizers[group].items():
                optimizer.load_state_dict(optimizer.state_dict() | {"state": states[name]})

    def _save_experiment(self) -> None:
        path = self.folder_name / "checkpoints" / f"checkpoint_{self.total_frames}.pt"
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as file:
            torch.save(self.state_dict(), file)
        if self.config.keep_checkpoints_num is not None:
            saved = checkpoints(self.folder_name)
            for older in saved[: saved.index(path) + 1][: -self.config.keep_checkpoints_num]:
                older.unlink()

    def _load_experiment(self) -> SafeExperiment:
        check_archive(Path(self.config.restore_file))
        return super()._load_experiment()


class _KeepingLogger(Logger):
    """Takes over from BenchMARL's logger, and from its JSON writer, which starts each file anew."""

    def __init__(self, stock: Logger) -> None:
        self.__dict__.update(vars(stock))
        self.evaluated_at: int | None = None
        self.latest: dict[str, list[float]] = {}
        if stock.json_writer is not None:
            self.json_writer, self.path = self, stock.json_writer.path

    def log_evaluation(
        self, rollouts: list[TensorDictBase], total_frames: int, step: int, **options: Any
    ) -> None:
        self.evaluated_at, self.latest = total_frames, _episode_metrics(rollouts)
        if wins := self.latest.get("win_rate"):
            self.log({"eval/win_rate": sum(wins) / len(wins)}, step=step)
        super().log_evaluation(rollouts, total_frames, step, **options)

    def write(self, total_frames: int, metrics: dict[str, Tensor], evaluation_step: int) -> None:
        self.latest = {name: x.tolist() for name, x in metrics.items()} | self.latest
        run = self.environment_name, self.task_name, self.algorithm_name, f"seed_{self.seed}"
        add_evaluation(self.path, RunName(*run), total_frames, self.latest, evaluation_step)


def _episode_metrics(rollouts: list[TensorDictBase]) -> dict[str, list[float]]:
    """Of each rollout's first episode, as the returns are."""
    metrics: dict[str, list[float]] = {}
    for rollout in rollouts:
        ends = rollout.get(("next", "done")).flatten().nonzero()
        last = int(ends[0]) if len(ends) else len(rollout) - 1
        metrics.setdefault("episode_length", []).append(last + 1)
        if (won := rollout.get(("next", "won"), None)) is not None:
            metrics.setdefault("win_rate", []).append(float(won[last]))
    return metrics


def pickled_settings(**arguments: Any) -> bytes:
    """The content of `config.pkl`, from an experiment's arguments."""
    arguments["task_config"] = arguments["task"].config
    return b"".join(pickle.dumps(arguments.get(name)) for name in _STORED.split())


def checkpoints(folder: Path) -> list[Path]:
    """Those of the run in `folder`, from the earliest to the latest."""
    frames = {x: x.stem.partition("_")[2] for x in folder.glob("checkpoints/checkpoint_*.pt")}
    return sorted((x for x in frames if frames[x].isdecimal()), key=lambda x: int(frames[x]))
