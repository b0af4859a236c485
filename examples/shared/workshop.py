"""Scheduling jobs on unrelated machines, as a batched TorchRL environment."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase


class Workshop(EnvBase):
    """Minimise the sum of each job's weight times its completion time, which is NP-hard.

    An instance has between half of `jobs` and all of them. Each step puts one "job" that is
    "waiting" at the end of one "machine"'s queue. "durations" is `[jobs, machines]`, with 0 where
    the machine cannot do the job. "backlog" is each queue's length, less their mean. An episode's
    return is minus its cost.
    """

    def __init__(self, jobs: int, machines: int, count: int, seed: int, device: str) -> None:
        super().__init__(batch_size=(count,), device=device)
        self.observation_spec = Composite(
            durations=Unbounded((count, jobs, machines)),
            weights=Unbounded((count, jobs)),
            waiting=Binary(jobs, (count, jobs), dtype=torch.bool),
            backlog=Unbounded((count, machines)),
            episode_return=Unbounded((count, 1)),
            shape=(count,),
        )
        self.action_spec = Composite(
            job=Categorical(jobs, (count,)), machine=Categorical(machines, (count,)), shape=(count,)
        )
        self.reward_spec = Unbounded((count, 1))
        self._set_seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        """New instances for every row, of which TorchRL keeps those that it asked for."""
        count, jobs, machines = self.observation_spec["durations"].shape
        lots = torch.rand(count, jobs, machines, generator=self.random)
        is_able = (lots > 0.3) | (lots == lots.amax(-1, True))
        durations = torch.empty(lots.shape).uniform_(0.1, 1, generator=self.random)
        sizes = torch.randint((jobs + 1) // 2, jobs + 1, (count, 1), generator=self.random)
        entries = {
            "durations": durations * is_able,
            "weights": torch.empty(count, jobs).uniform_(0.1, 1, generator=self.random),
            "waiting": torch.arange(jobs) < sizes,
            "backlog": torch.zeros(count, machines),
            "episode_return": torch.zeros(count, 1),
        }
        return TensorDict(entries, self.batch_size, device=self.device)

    def _step(self, state: TensorDictBase) -> TensorDictBase:
        job, machine = state["job"].unsqueeze(-1), state["machine"].unsqueeze(-1)
        duration = of_job(state["durations"], state["job"]).gather(-1, machine)
        waiting = state["waiting"].scatter(-1, job, False)
        backlog = state["backlog"].scatter_add(-1, machine, duration)
        # The mean queue is the clock. The jobs that wait pay as it advances, and this one pays the
        # rest of its completion time.
        tick, weights = backlog.mean(-1, True), state["weights"]
        cost = weights.gather(-1, job) * backlog.gather(-1, machine)
        cost = cost + tick * (weights * waiting).sum(-1, True)
        done = ~waiting.any(-1, True)
        return state.select("durations", "weights").update(
            {
                "waiting": waiting,
                "backlog": backlog - tick,
                "episode_return": state["episode_return"] - cost,
                "reward": -cost,
                "done": done,
                "terminated": done,
            }
        )

    def _set_seed(self, seed: int) -> None:
        self.random = torch.Generator().manual_seed(seed)


def of_job(table: torch.Tensor, job: torch.Tensor) -> torch.Tensor:
    """The chosen job's row of a `[..., jobs, features]` table."""
    index = job[..., None, None].expand(*job.shape, 1, table.shape[-1])
    return table.gather(-2, index).squeeze(-2)
