"""The two TorchRL training loops: on-policy for PPO, and off-policy for SAC and Q-learning."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torchrl.collectors import Collector
from torchrl.data import (
    LazyTensorStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from torchrl.envs import EnvBase
from torchrl.objectives import SoftUpdate

from .checkpoints import Replay
from .envs import lacks_mask
from .run import Report, RunSettings, descend

Prepare = Callable[[TensorDictBase], TensorDictBase]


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
    """PPO only."""
    max_grad_norm: float = 0.5
    """PPO only."""
    reward_scale: float = 1.0
    """PPO only."""


@dataclass(kw_only=True)
class OffPolicySettings(LoopSettings):
    updates_per_batch: int
    random_frames: int = 0
    """Frames to collect before the first update, from the untrained policy if there is a mask."""
    polyak: float = 0.995
    """How much of the target critics an update keeps."""


def _batches(
    env: EnvBase, actor: Any, settings: LoopSettings, report: Report, **options: Any
) -> Iterator[TensorDictBase]:
    """Collect and record the frames that are still to come."""
    size = settings.frames_per_batch
    total = math.ceil((settings.frames - report.frames) / size) * size
    if total <= 0:
        return
    if report.frames:  # a resumed run must not replay its first episodes
        env.set_seed(settings.seed + report.frames)
        options["init_random_frames"] = max(0, options.get("init_random_frames", 0) - report.frames)
    collector = Collector(env, actor, frames_per_batch=size, total_frames=total, **options)
    for batch in collector:
        report.record(batch)
        yield batch
        collector.update_policy_weights_()
    collector.shutdown()


def _counted(batch: TensorDictBase) -> TensorDictBase:
    """The steps in one row, without padding, which would only take up room in a buffer."""
    keep = batch.get(("collector", "mask"), None)
    return batch.flatten() if keep is None else batch[keep]


def _agents_flags(batch: TensorDictBase) -> list[tuple[str, ...]]:
    """Who is alive, and who was truncated. A loss finds these by itself, and so lists neither."""
    groups = [name for name, x in batch.items() if is_tensor_collection(x) and x.ndim > batch.ndim]
    names = ("mask", "truncated")
    return [(*step, x, name) for step in [(), ("next",)] for x in groups for name in names]


def train_on_policy(
    env: EnvBase,
    actor: Any,
    estimator: Any,
    loss: Any,
    settings: OnPolicySettings,
    report: Report,
    prepare: Prepare = lambda batch: batch,
    keep_rows: bool = False,
) -> None:
    """`prepare` turns a collected batch into the transitions to learn from.

    With `keep_rows`, as a recurrent network needs, minibatches are of whole rows, padding and all.
    """
    optimizer = torch.optim.Adam(loss.parameters(), settings.lr, eps=1e-5, fused=True)
    report.track(loss=loss, optimizer=optimizer)
    buffer, frames = ReplayBuffer(), report.frames
    for batch in map(prepare, _batches(env, actor, settings, report)):
        optimizer.param_groups[0]["lr"] = settings.lr * (1 - frames / settings.frames)
        frames = report.frames
        batch["next", "reward"] = batch["next", "reward"] * settings.reward_scale
        batch = estimator(batch)
        report.check([batch], loss, estimator, stand_in=lacks_mask(env))
        steps = batch if keep_rows else _counted(batch)
        if not len(steps):
            continue
        if keep_rows or len(steps) != len(buffer):  # each batch must replace the whole of the last
            buffer = ReplayBuffer(
                storage=LazyTensorStorage(len(steps), device=settings.device),
                sampler=SamplerWithoutReplacement(),
                batch_size=math.ceil(settings.batch_size / steps[0].numel()),
            )
        buffer.extend(steps)
        for _ in range(settings.epochs):
            for minibatch in buffer:
                metrics = loss(minibatch)
                descend(metrics, optimizer, settings.max_grad_norm)
        report.end_batch(loss, metrics)
    report.save(loss)


def train_off_policy(
    env: EnvBase,
    actor: Any,
    loss: Any,
    settings: OffPolicySettings,
    report: Report,
    prepare: Prepare = lambda batch: batch,
    exploration: Any = None,
    sampler: Any = None,
    capacity: int | None = None,
    **collector_options: Any,
) -> None:
    """`exploration` is a part of `actor` to anneal after each batch, such as an `EGreedyModule`.

    The buffer keeps the last `capacity` frames, or by default all.
    """
    optimizer = torch.optim.Adam(loss.parameters(), settings.lr, fused=True)
    targets = SoftUpdate(loss, eps=settings.polyak)
    capacity = (capacity or max(settings.frames, report.frames)) + settings.frames_per_batch
    # Only a TensorDictReplayBuffer marks in the batch where a sampler's slices start.
    buffer = (ReplayBuffer if sampler is None else TensorDictReplayBuffer)(
        storage=LazyTensorStorage(capacity, device=settings.device),
        sampler=sampler,
        batch_size=settings.batch_size,
    )
    n_step_keys = ["steps_to_next_obs", "gamma", "nonterminal"]
    stored = [*loss.in_keys, *n_step_keys, *([] if sampler is None else [sampler.traj_key])]
    report.track(loss=loss, optimizer=optimizer, replay=Replay(buffer))
    if exploration is not None:
        report.track(exploration=exploration)
    metrics = None
    for batch in _batches(env, actor, settings, report, **collector_options):
        steps = prepare(batch)
        # N-step sums hide a stale mask, which the single steps show.
        checked = [batch, steps] if "steps_to_next_obs" in steps else [steps]
        report.check(checked, loss, stand_in=lacks_mask(env))
        buffer.extend(_counted(steps).select(*stored, *_agents_flags(steps), strict=False))
        if len(buffer) and report.frames >= settings.random_frames:
            for _ in range(settings.updates_per_batch):
                metrics = loss(buffer.sample())
                descend(metrics, optimizer)
                targets.step()
        if exploration is not None:
            exploration.step(batch.numel())
        report.end_batch(loss, metrics)
    report.save(loss)
