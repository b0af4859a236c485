"""What the three commands do: run one job of a sweep, resume a run, and evaluate a checkpoint."""

from __future__ import annotations

import argparse
import hashlib
import io
import json
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarl import hydra_config
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from ..report import ResultError, lock_run
from ..report._evaluations import read_evaluations
from ..report._settings import (
    BENCHMARL,
    UNFINISHED,
    Settings,
    last_evaluation_due,
    read_settings,
    unpickled_settings,
)
from ._experiment import SafeExperiment, checkpoints, pickled_settings
from ._task_choices import TASKS


def run_job(config: DictConfig) -> None:
    """Train the run that Hydra composed, or go on with the one that has its settings.

    A run is known by its settings, since its job's number changes when the sweep grows.
    """
    job = HydraConfig.get()
    arguments = _arguments(config, job.runtime.choices["task"])
    title = (
        f"{job.runtime.choices['algorithm']} on {job.runtime.choices['task']}, seed {config.seed}"
    )
    experiment = arguments["config"]
    if experiment.restore_file is not None:
        SafeExperiment(**arguments).run()
        return
    settings = unpickled_settings(io.BytesIO(pickled_settings(**arguments)))
    root, pattern = _where_runs_lie(job, experiment.save_folder)
    # The folder has a lock of its own, but two sweeps could each make one.
    digest = hashlib.sha256(json.dumps(settings, default=str, sort_keys=True).encode()).hexdigest()
    lock = lock_run(root, f".locks/{digest[:16]}")
    try:
        folder = _earlier_run(root, pattern, settings)
        if folder is not None and _is_finished(folder, settings):
            print(f"{title} is finished, in {folder}.")
            return
        if folder is not None and (saved := checkpoints(folder)):
            arguments["config"] = replace(experiment, restore_file=str(saved[-1]))
        run = SafeExperiment(**arguments, folder=folder)
        (run.folder_name / UNFINISHED).touch()
        print(f"{title} trains from frame {run.total_frames:,}, in {run.folder_name}.", flush=True)
        run.run()
    finally:
        lock.release()


def reopened(description: str | None) -> SafeExperiment:
    """The run of the checkpoint that the command line names."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("checkpoint_file", type=Path, help="one of a run's checkpoints/*.pt")
    try:
        return SafeExperiment.reload_from_file(parser.parse_args().checkpoint_file)
    except (ResultError, OSError) as error:
        sys.exit(str(error))


def _arguments(config: DictConfig, choice: str) -> dict[str, Any]:
    """Those of an experiment."""
    if choice in TASKS:  # BenchMARL would warn that it has no schema for them
        task = TASKS[choice].get_task(OmegaConf.to_object(config.task))  # type: ignore[arg-type]
    else:
        task = hydra_config.load_task_config_from_hydra(config.task, choice)
    return {
        "task": task,
        "algorithm_config": hydra_config.load_algorithm_config_from_hydra(config.algorithm),
        "model_config": hydra_config.load_model_config_from_hydra(config.model),
        "seed": config.seed,
        "config": hydra_config.load_experiment_config_from_hydra(config.experiment),
        "critic_model_config": hydra_config.load_model_config_from_hydra(config.critic_model),
    }


def _where_runs_lie(job: Any, save_folder: str | None) -> tuple[Path, str]:
    """A folder, and the pattern of the runs' folders in it."""
    own = Path(job.runtime.output_dir)
    if save_folder is not None or job.mode != RunMode.MULTIRUN:
        return Path(save_folder or own).resolve(), "*"
    depth = len(Path(str(job.sweep.subdir)).parts)
    return [own, *own.parents][depth], "/".join("*" * (depth + 1))


def _earlier_run(root: Path, pattern: str, settings: Settings) -> Path | None:
    for folder in sorted(path.parent for path in root.glob(f"{pattern}/{BENCHMARL}")):
        with suppress(ResultError):  # a kill can leave half a file, in a run that has nothing else
            if read_settings(folder) == settings:
                return folder
    return None


def _is_finished(folder: Path, settings: Settings) -> bool:
    """BenchMARL's own command marks no run as unfinished, so there the evaluations must tell."""
    if (folder / UNFINISHED).exists():
        return False
    if not (settings["experiment.evaluation"] and settings["experiment.create_json"]):
        return True
    runs = [run for path in folder.glob("[!.]*.json") for run in read_evaluations(path).values()]
    return any(x >= (last_evaluation_due(settings) or 0) for run in runs for x in run)
