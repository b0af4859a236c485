"""What a speed race is, and the pieces that the sections build theirs from."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal, get_args

import torch

from common.machine import default_device
from races.timing import Work

Section = Literal[
    "distribution",
    "loss",
    "skip",
    "recurrent",
    "estimator",
    "environment",
    "tokens",
    "head",
    "grpo",
    "memory",
]


@dataclass
class Settings:
    sections: tuple[Section, ...] = get_args(Section)
    device: str = default_device()
    compile: bool = False
    """Compile ours with fullgraph=True, and each peer as far as it goes. The head and memory
    sections are left out."""
    profile: bool = False
    """Count each entry's tensor operations instead of timing it."""
    rounds: int = 41
    """Single rounds scatter by 10%. A race ends sooner once it has taken eight seconds."""
    threads: int = torch.get_num_threads()


@dataclass
class Race:
    """Functions that return the same tensors: "ours", and its peers."""

    title: str
    entries: dict[str, Work]
    limits: dict[str, Work] = field(default_factory=dict)
    """Less work than ours must do, by name."""
    is_random: bool = False
    """Then the entries cannot be compared, and the caller has checked them another way."""
    rtol: float = 1e-3
    atol: float = 1e-5

    @property
    def peers(self) -> list[str]:
        return [name for name in self.entries if name != "ours"]


def installed(peer: str, module: str) -> ModuleType | None:
    """A peer takes part only if its package can be imported."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        print(f"{peer} is left out: {error}", file=sys.stderr)
        return None


def maybe_compile(function: Any, settings: Settings, name: str) -> Any:
    if not settings.compile:
        return function
    return torch.compile(function, fullgraph=name == "ours", dynamic=False)


def with_gradients(function: Callable, *leaves: torch.Tensor) -> tuple[torch.Tensor, ...]:
    value = function()
    return value.detach(), *torch.autograd.grad(value, leaves)
