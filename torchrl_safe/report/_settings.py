"""The settings that a run left beside its result file, and how far it was to go."""

from __future__ import annotations

import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from ._files import ResultError

Settings = dict[str, Any]
"""Plain values under dotted names, such as `"algorithm.cooperative"`."""

BENCHMARL, EXAMPLE = "config.pkl", "run.json"
UNFINISHED = "unfinished"
"""A file that lies in a run's folder from its start to its end."""

# The pickles of BenchMARL's file, in order. The callbacks that follow are no settings.
_SECTIONS = ("task_class", "task", "algorithm", "model", "seed", "experiment", "critic_model")
# Where a run trains, and what it writes, changes nothing that it learns.
_PLACES = ("sampling_device", "train_device", "buffer_device", "parallel_collection")
_LOGS = ("loggers", "project_name", "wandb_extra_kwargs", "render", "save_folder")
_SAVING = ("checkpoint_interval", "checkpoint_at_end", "keep_checkpoints_num")
_RESTORING = ("restore_file", "restore_map_location", "exclude_buffer_from_checkpoint")
_INCIDENTAL = {
    *(f"experiment.{name}" for name in (*_PLACES, *_LOGS, *_SAVING, *_RESTORING)),
    *("device", "threads", "checkpoint_every", "evaluate_every"),
    *("out", "overwrite", "resume", "evaluate", "export"),
}
# What an algorithm runs with if it lacks one of these settings, or was stored before it had it.
_IMPLIED = {
    "algorithm.agent_mask_key": "mask",
    "algorithm.cooperative": None,
    "algorithm.double_dqn": False,
    "algorithm.n_steps": 1,
    "algorithm.normalize_advantage": False,
}


def read_settings(folder: Path) -> Settings:
    """Those of the run in `folder` that bear on its results, or none if it recorded none."""
    for path, read in [
        (folder / BENCHMARL, unpickled_settings),
        (folder / EXAMPLE, _example_settings),
        (folder.parent / ".hydra" / "config.yaml", _hydra_settings),
    ]:
        if path.exists():
            try:
                with path.open("rb") as file:
                    return read(file)
            except ImportError:
                raise
            except Exception as error:  # a damaged pickle can raise anything
                raise ResultError(
                    f"{path} is damaged ({error!r:.200}). Restore it, or move its run elsewhere."
                ) from None
    return {}


def unpickled_settings(file: BinaryIO) -> Settings:
    """Read BenchMARL's `config.pkl` as data: nothing that it names is imported or called."""
    return _IMPLIED | _flattened({name: _InertUnpickler(file).load() for name in _SECTIONS})


def last_evaluation_due(settings: Settings) -> int | None:
    """The frames that a finished run's last evaluation has at least, if the settings tell."""
    if "frames" in settings:
        return settings["frames"]
    try:
        return min(_due_in_batches(settings, kind) for kind in ("on_policy", "off_policy"))
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None


def _due_in_batches(settings: Settings, kind: str) -> int:
    """BenchMARL evaluates after its first batch, and then at each multiple of the interval."""
    batch = settings[f"experiment.{kind}_collected_frames_per_batch"]
    limits = settings["experiment.max_n_frames"], (settings["experiment.max_n_iters"] or 0) * batch
    total = -(-min(filter(None, limits)) // batch) * batch
    return max(batch, total - total % settings["experiment.evaluation_interval"])


def _example_settings(file: BinaryIO) -> Settings:
    settings = _flattened(json.load(file)["settings"])
    return settings | {"frames": int(settings["frames"])}


def _hydra_settings(file: BinaryIO) -> Settings:
    import yaml

    return _IMPLIED | _flattened(yaml.safe_load(file))


class _Inert:
    """Stands in for whatever a pickle names, and only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self)[str(key)] = value

    def append(self, item: Any) -> None:
        self[len(vars(self))] = item


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})


def _flattened(config: Mapping[str, Any]) -> Settings:
    """A setting that is itself a dictionary stays one value, so an added key is a difference."""
    settings = {}
    for section, value in _plain(config).items():
        if isinstance(value, dict):
            settings.update({f"{section}.{key}": x for key, x in value.items()})
        else:
            settings[section] = value
    return {name: value for name, value in settings.items() if name not in _INCIDENTAL}


def _plain(value: Any) -> Any:
    if isinstance(value, _Inert):
        # BenchMARL's models note on their configs that they were used.
        public = {key: x for key, x in vars(value).items() if not key.startswith("_")}
        value = {"class": type(value), **public}
    if isinstance(value, dict):
        return {str(key): _plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(x) for x in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)  # 1 and 1.0 are one setting
    return value.__name__ if isinstance(value, type) else value
