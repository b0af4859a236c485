"""The two TorchRL training loops: on-policy for PPO, and off-policy for SAC."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import EnvBase
from torchrl.objectives import SoftUpdate

from .run import Report, RunSettings, descend


@dataclass(kw_only=True)
class LoopSettings(RunSettings):
    envs: int
    """Copies of the environment that run side by side."""
    frames_per_batch: int
    """Frames collected between two rounds of updates."""
    batch_size: int
    """Frames in one update."""
    lr: float
    gamma: float = 0.99


@dataclass(kw_only=True)
class OnPolicySettings(LoopSettings):
    epochs: int = 4
    max_grad_norm: float = 0.5
    reward_scale: float = 1.0


@dataclass(kw_only=True)
class OffPolicySettings(LoopSettings):
    updates_per_batch: int
    random_frames: int = 0
    """Frames to collect before the first update, from the untrained policy if there is a mask."""
    polyak: float = 0.995
    """How much of the target critics an update keeps."""


def _collector(env: EnvBase, actor: Any, settings: LoopSettings, **options: Any) -> Collector:
    size = settings.frames_per_batch
    total = math.ceil(settings.frames / size) * size
    return Collector(env, actor, frames_per_batch=size, total_frames=total, **options)


def train_on_policy(
    env: EnvBase, actor: Any, estimator: Any, loss: Any, settings: OnPolicySettings, report: Report
) -> None:
    optimizer = torch.optim.Adam(loss.parameters(), settings.lr, eps=1e-5, fused=True)
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(settings.frames_per_batch, device=settings.device),
        sampler=SamplerWithoutReplacement(),
        batch_size=settings.batch_size,
    )
    collector = _collector(env, actor, settings)
    for batch in collector:
        optimizer.param_groups[0]["lr"] = settings.lr * (1 - report.frames / settings.frames)
        report.record(batch)
        batch["next", "reward"] = batch["next", "reward"] * settings.reward_scale
        buffer.extend(estimator(batch).flatten())
        for _ in range(settings.epochs):
            for minibatch in buffer:
                descend(loss(minibatch), optimizer, settings.max_grad_norm)
        collector.update_policy_weights_()
    collector.shutdown()
    report.save(loss)


def train_off_policy(
    env: EnvBase,
    actor: Any,
    loss: Any,
    settings: OffPolicySettings,
    report: Report,
    **collector_options: Any,
) -> None:
    optimizer = torch.optim.Adam(loss.parameters(), settings.lr, fused=True)
    targets = SoftUpdate(loss, eps=settings.polyak)
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(
            settings.frames + settings.frames_per_batch, device=settings.device
        ),
        batch_size=settings.batch_size,
    )
    collector = _collector(env, actor, settings, **collector_options)
    for batch in collector:
        report.record(batch)
        buffer.extend(batch.select(*loss.in_keys).flatten())
        if report.frames < settings.random_frames:
            continue
        for _ in range(settings.updates_per_batch):
            descend(loss(buffer.sample()), optimizer)
            targets.step()
        collector.update_policy_weights_()
    collector.shutdown()
    report.save(loss)
