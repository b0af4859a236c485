"""A rollout's roles, the layouts in which a loss may get it, and such losses."""

from dataclasses import dataclass
from functools import cached_property

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.collectors.utils import split_trajectories
from torchrl.data import LazyTensorStorage, RandomSampler, SliceSampler, TensorDictReplayBuffer
from torchrl.modules import ProbabilisticActor, TanhNormal

from torchrl_safe import ClipPPOLoss, MaskedCategorical

Key = tuple[str, ...]
IDS, VALID = ("collector", "traj_ids"), ("collector", "mask")


@dataclass
class Game:
    """What the harness knows of a rollout, apart from what `check_masks` makes of it."""

    collected: TensorDictBase
    is_in_turns: bool
    is_cooperative: bool

    @cached_property
    def steps(self) -> TensorDictBase:
        """`[rows, time]`, with one trajectory id for each episode, whoever died in it."""
        steps = self.collected.clone().reshape(-1, self.collected.shape[-1])
        starts = steps["next", "done"][..., 0].roll(1, -1)
        starts[:, 0] = True
        return steps.set(IDS, starts.flatten().cumsum(0).view_as(starts)).refine_names(None, "time")

    @cached_property
    def groups(self) -> list[Key]:
        return [(name,) for name in self.steps.keys() if self.has(name, "action")] or [()]  # noqa: SIM118

    def has(self, *key: str) -> bool:
        return key in self.steps.keys(True) or (len(key) == 1 and key[0] in self.steps)

    def legal(self, group: Key) -> Key | None:
        """TicTacToeEnv calls its action mask "mask"."""
        names = ["action_mask"] if group else ["action_mask", "mask"]
        return next(((*group, name) for name in names if self.has(*group, name)), None)

    def turn(self, group: Key) -> Key | None:
        """TorchRL's wrapper writes whose turn it is as the group's "mask"."""
        name = "turn" if self.has(*group, "turn") else "mask"
        return (*group, name) if self.is_in_turns and group else None

    @cached_property
    def lives(self) -> list[Key]:
        """The masks that say who is alive."""
        keys = [(*group, "mask") for group in self.groups if group and self.has(*group, "mask")]
        return [key for key in keys if key != self.turn(key[:-1])]

    def acts(self, group: Key, steps: TensorDictBase) -> Tensor:
        key = self.turn(group) or ((*group, "mask") if (*group, "mask") in self.lives else None)
        return (
            torch.ones(steps.get(group).shape if group else steps.shape, dtype=torch.bool)
            if key is None
            else steps[key]
        )

    def observation(self, group: Key) -> Key:
        names = ["observation", "pixels", "board", "fen_hash"]
        key = next((*group, name) for name in names if self.has(*group, name))
        return (*key, "observation") if self.has(*key, "observation") else key

    def reward(self, group: Key) -> Key:
        keys = [("reward",), (*group, "reward"), ("player0", "reward")]
        return next(key for key in keys if self.has("next", *key))

    @property
    def needs_own_turns(self) -> bool:
        """Whether a loss refuses the rollout as it is."""
        return self.is_in_turns and not self.lives and self.groups != [()]

    def losses(self, is_masked: bool = True) -> list[ClipPPOLoss]:
        """One for each group. `check_masks` runs no network, so their sizes do not matter."""
        return [
            self._loss(group, self.legal(group) if is_masked else None) for group in self.groups
        ]

    def _loss(self, group: Key, legal: Key | None) -> ClipPPOLoss:
        def network(out: str) -> TensorDictModule:
            return TensorDictModule(nn.Linear(1, 1), [self.observation(group)], [(*group, out)])

        reads = {"logits": (*group, "logits")} | ({"mask": legal} if legal else {})
        kind = MaskedCategorical if legal else TanhNormal
        actor = ProbabilisticActor(
            network("logits"), reads, [(*group, "action")], distribution_class=kind
        )
        loss = ClipPPOLoss(actor, network("state_value"))
        loss.set_keys(
            action=(*group, "action"), value=(*group, "state_value"), reward=self.reward(group)
        )
        if self.has("next", *group, "done"):
            loss.set_keys(done=(*group, "done"), terminated=(*group, "terminated"))
        if self.is_cooperative:
            loss.make_value_estimator(cooperative=True)
        return loss


def padded(steps: TensorDictBase) -> TensorDictBase:
    return split_trajectories(steps.clone(), prefix="collector")


def sampled(steps: TensorDictBase, sampler: RandomSampler | SliceSampler) -> TensorDictBase:
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps.numel()), sampler=sampler)
    buffer.extend(steps.reshape(-1))
    return buffer.sample(512)


LAYOUTS = {
    "flat": lambda steps: steps,
    "padded": padded,
    "slices": lambda x: sampled(x, SliceSampler(slice_len=8, traj_key=IDS, strict_length=False)),
    "shuffled": lambda steps: sampled(steps, RandomSampler()),
}
