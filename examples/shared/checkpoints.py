"""A run's folder, and the files from which it is resumed or evaluated."""

import io
import itertools
import json
import pickle
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, is_tensor_collection
from torchrl.data import ReplayBuffer

from torchrl_safe.report import ResultError, check_archive, replacing

WEIGHTS, STATE, ABOUT = "checkpoint.pt", "resume.pt", "run.json"
CURVE, PLOT, LOG, RESULTS = "curve.csv", "curve.png", "tensorboard", "results.json"


def unused_folder(wanted: Path) -> Path:
    """Make `wanted`, or else the first of `wanted-2`, `wanted-3`, ... that does not exist."""
    wanted.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = wanted if number == 1 else Path(f"{wanted}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def is_unstarted(folder: Path) -> bool:
    """Whether it holds a run that was stopped before its first checkpoint."""
    return [(folder / name).exists() for name in (ABOUT, STATE, WEIGHTS)] == [True, False, False]


def vacate(folder: Path, overwrite: bool) -> None:
    """Refuse a folder that holds a run, or remove that run's files and no others."""
    files = [folder / name for name in (WEIGHTS, STATE, ABOUT, CURVE, PLOT, RESULTS)]
    if not overwrite and any(file.exists() for file in files):
        sys.exit(
            f"--out {folder} already holds a run. Name another folder, carry the run on with "
            f"--resume {folder}, or replace it with --overwrite."
        )
    for file in files:
        file.unlink(missing_ok=True)
    if overwrite and (folder / LOG).exists():
        shutil.rmtree(folder / LOG)


@contextmanager
def exiting(doing: str) -> Iterator[None]:
    """Stop the script with a message, where the files or the system refuse."""
    try:
        yield
    except OSError as error:
        sys.exit(f"\n{doing}: {error.strerror}.")
    except ResultError as error:
        sys.exit(f"\n{doing}: {error}")


def write_bytes(content: bytes | memoryview, path: Path) -> None:
    """All or nothing: a kill or a full disk leaves the earlier file whole."""
    with exiting(f"Could not write {path}, which is left as it was"), replacing(path) as file:
        file.write(content)


def write(content: dict, path: Path) -> None:
    buffer = io.BytesIO()  # torch.save would report a full disk as a RuntimeError of its own
    torch.save(content, buffer)
    write_bytes(buffer.getbuffer(), path)


def _read(path: Path, flag: str) -> dict:
    try:
        check_archive(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        sys.exit(f"{flag} takes the folder of a run that has written {path.name}; found no {path}.")
    except (OSError, EOFError, KeyError, RuntimeError, ValueError, pickle.UnpicklingError):
        sys.exit(f"{flag}: {path} is damaged, or is not a checkpoint.")


def read_state(folder: Path) -> dict:
    if is_unstarted(folder):
        return {"settings": settings_beside(folder, "--resume")}
    state = _read(folder / STATE, "--resume")
    if not isinstance(state, dict) or "settings" not in state:
        sys.exit(f"--resume: {folder / STATE} is not one that these scripts wrote.")
    return state


def _weights_file(path: Path) -> Path:
    return path if path.is_file() else path / WEIGHTS


def settings_beside(path: Path, flag: str = "--evaluate") -> dict[str, Any]:
    """The settings of the run that wrote some weights, if they are still in its folder."""
    about = _weights_file(path).with_name(ABOUT)
    try:
        return {**json.loads(about.read_bytes())["settings"]} if about.exists() else {}
    except (ValueError, KeyError, TypeError):
        sys.exit(f"{flag}: {about} is damaged. Remove it, and pass the run's flags.")


def load_weights(loss: torch.nn.Module, path: Path) -> None:
    """A loss holds its networks' own parameters, so this loads the policy too."""
    weights = _read(_weights_file(path), "--evaluate")
    try:
        loss.load_state_dict(weights)
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        sys.exit(
            f"--evaluate: {path} does not fit these networks. Use the script, the --env, the "
            f"--hidden or --network, and the TorchRL that it was trained with.\n"
            f"{str(error)[:400]}"
        )


@dataclass
class Replay:
    """A buffer's steps as plain tensors, which load into a buffer of any capacity."""

    buffer: ReplayBuffer

    def state_dict(self) -> dict:
        if not len(self.buffer):
            return {}
        steps = self.buffer[:].clone()
        groups = {key: x.shape for key, x in steps.items(True) if is_tensor_collection(x)}
        return {"steps": steps.to_dict(), "count": len(steps), "groups": groups}

    def load_state_dict(self, state: dict) -> None:
        if state:
            steps = TensorDict(state["steps"], [state["count"]])
            for key, shape in state["groups"].items():
                steps[key].batch_size = shape
                if len(shape) > 1 and "mask" not in steps[key]:
                    # Up to version 0.4, a team's mask was called "alive", or nobody could die.
                    steps[key]["mask"] = steps[key].pop(
                        "alive", torch.ones(shape, dtype=torch.bool)
                    )
            self.buffer.extend(steps)
