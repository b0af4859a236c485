"""The files from which a run is resumed or evaluated."""

import json
import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, is_tensor_collection
from torchrl.data import ReplayBuffer

WEIGHTS, STATE, ABOUT = "checkpoint.pt", "resume.pt", "run.json"


def write(content: dict, path: Path) -> None:
    """All or nothing: a run that is killed meanwhile leaves the earlier file whole."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(content, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _read(path: Path, flag: str) -> dict:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        sys.exit(f"{flag} takes the folder of a run that has written {path.name}; found no {path}.")
    except (OSError, EOFError, KeyError, RuntimeError, pickle.UnpicklingError) as error:
        sys.exit(f"{flag}: {path} is damaged, or is not a checkpoint ({type(error).__name__}).")


def read_state(folder: Path) -> dict:
    return _read(folder / STATE, "--resume")


def _weights_file(path: Path) -> Path:
    return path if path.is_file() else path / WEIGHTS


def settings_beside(path: Path) -> dict[str, Any]:
    """The settings of the run that wrote some weights, if they are still in its folder."""
    about = _weights_file(path).with_name(ABOUT)
    try:
        return json.loads(about.read_text())["settings"] if about.exists() else {}
    except (ValueError, KeyError, TypeError):
        sys.exit(f"--evaluate: {about} is damaged. Remove it, and pass the run's flags.")


def load_weights(loss: torch.nn.Module, path: Path) -> None:
    """A loss holds its networks' own parameters, so this loads the policy too."""
    weights = _read(_weights_file(path), "--evaluate")
    try:
        loss.load_state_dict(weights)
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        sys.exit(
            f"--evaluate: {path} does not fit these networks. Use the script, the --env, the "
            f"--hidden and the TorchRL that it was trained with.\n{str(error)[:400]}"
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
            self.buffer.extend(steps)
