"""A trained policy as a file that runs without TorchRL."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, unravel_key
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from .checkpoints import write_bytes


@dataclass(kw_only=True)
class Exportable:
    export: Path | None = None
    """Write the greedy policy to this file: ONNX for .onnx, or torch.export's format for .pt2."""


class Greedy(torch.nn.Module):
    """From the tensors that an actor reads to its greedy actions, and any next states."""

    def __init__(self, actor: Any, out_keys: list) -> None:
        super().__init__()
        self.actor, self.out_keys = actor, out_keys

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        state = TensorDict(dict(zip(self.actor.in_keys, inputs, strict=True)))
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            state = self.actor(state)
        return tuple(state[key] for key in self.out_keys)


def export(actor: Any, env: EnvBase, path: Path | None) -> None:
    """Write `actor` for batches of any size, if there is a `path`."""
    if path is None:
        return
    state = env.reset()[[0, 0]]  # a batch of one would be taken for a constant size
    inputs = tuple(state[key] for key in actor.in_keys)
    sizes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),)
    later = [unravel_key(("next", key)) for key in actor.in_keys]
    out_keys = [*env.action_keys, *(key for key in later if key in actor.out_keys)]
    policy = Greedy(actor, out_keys).eval()
    program = torch.export.export(policy, inputs, dynamic_shapes=sizes, strict=False)
    reads, writes = _names(actor.in_keys), _names(out_keys)
    if path.suffix == ".onnx":
        names = {"input_names": reads, "output_names": writes}
        model = torch.onnx.export(program, dynamo=True, verbose=False, **names).model_proto
        write_bytes(model.SerializeToString(), path)
    else:
        torch.export.save(program, file := io.BytesIO())
        write_bytes(file.getbuffer(), path)
    print(f"{path} maps ({', '.join(reads)}) to ({', '.join(writes)})")


def _names(keys: list) -> list[str]:
    return [key if isinstance(key, str) else "_".join(key) for key in keys]
