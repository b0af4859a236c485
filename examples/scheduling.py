"""PPO with an attention policy that schedules jobs: it picks a job, and then a machine for it."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from tensordict import TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import Tensor, nn
from torchrl.collectors.utils import split_trajectories
from torchrl.envs import ExplorationType
from torchrl.modules import MLP

from shared.checkpoints import load_weights
from shared.envs import episode_returns, mean_return
from shared.export import Exportable, export
from shared.loops import OnPolicySettings, train_on_policy
from shared.run import Report, parse
from shared.workshop import Workshop, of_job
from torchrl_safe import GAE, ClipPPOLoss, MaskedCategorical


@dataclass(kw_only=True)
class Settings(OnPolicySettings, Exportable):
    env: Literal["workshop"] = "workshop"
    impl: Literal["safe"] = "safe"
    """TorchRL's own PPO would score a machine for another job than the one that was picked."""
    frames: int = 100_000
    envs: int = 64
    frames_per_batch: int = 2048
    batch_size: int = 512
    epochs: int = 3
    lr: float = 5e-3
    gamma: float = 1.0
    jobs: int = 12
    """The most jobs in an instance. The fewest are half as many."""
    machines: int = 3
    width: int = 32
    """Features of each job in the network."""
    entropy_coeff: float = 0.02


class Encoder(nn.Module):
    """Lets each job attend to those that are waiting.

    The other places are padding inside an observation, which only the network can mask. With no
    job waiting, as in a row of zeros, the attention is NaN.
    """

    def __init__(self, machines: int, width: int) -> None:
        super().__init__()
        self.embed = MLP(3 * machines + 2, width, num_cells=[width], activation_class=nn.ReLU)
        self.attention = nn.MultiheadAttention(width, 1, batch_first=True)

    def forward(
        self, durations: Tensor, weights: Tensor, backlog: Tensor, waiting: Tensor
    ) -> Tensor:
        is_able = durations > 0
        shortest = durations.where(is_able, 1).amin(-1, True)
        queues = backlog.unsqueeze(-2) * is_able
        features = torch.cat([durations, is_able, queues, shortest, weights.unsqueeze(-1)], -1)
        jobs = self.embed(features.where(waiting.unsqueeze(-1), 0))
        rows, absent = jobs.flatten(0, -3), ~waiting.flatten(0, -2)
        context, _ = self.attention(rows, rows, rows, key_padding_mask=absent)
        return (jobs + context.reshape(jobs.shape)).relu()


class MachineHead(nn.Module):
    """The second part's logits and its mask, both of which depend on the job that was picked."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = MLP(width + 2, 1, num_cells=[width], activation_class=nn.ReLU)

    def forward(self, jobs: Tensor, durations: Tensor, backlog: Tensor, job: Tensor) -> tuple:
        own = of_job(durations, job)
        picked = of_job(jobs, job).unsqueeze(-2).expand(*own.shape, -1)
        features = torch.cat([picked, torch.stack([own, backlog], -1)], -1)
        return self.net(features).squeeze(-1), own > 0


class JobHead(nn.Linear):
    def forward(self, jobs: Tensor) -> Tensor:
        return super().forward(jobs).squeeze(-1)


class ValueHead(nn.Linear):
    def forward(self, jobs: Tensor, waiting: Tensor) -> Tensor:
        return super().forward(jobs).where(waiting.unsqueeze(-1), 0).sum(-2)


def networks(machines: int, width: int) -> tuple[nn.Module, nn.Module]:
    def encoder() -> TensorDictModule:
        in_keys = ["durations", "weights", "backlog", "waiting"]
        return TensorDictModule(Encoder(machines, width), in_keys, ["jobs"])

    def draw(name: str, mask: str) -> ProbabilisticTensorDictModule:
        return ProbabilisticTensorDictModule(
            {"logits": f"{name}_logits", "mask": mask},
            [name],
            distribution_class=MaskedCategorical,
            default_interaction_type=ExplorationType.RANDOM,
            return_log_prob=True,
        )

    actor = ProbabilisticTensorDictSequential(
        encoder(),
        TensorDictModule(JobHead(width, 1), ["jobs"], ["job_logits"]),
        draw("job", "waiting"),
        TensorDictModule(
            MachineHead(width), ["jobs", "durations", "backlog", "job"], ["machine_logits", "able"]
        ),
        draw("machine", "able"),
        return_composite=True,
    )
    value = TensorDictModule(ValueHead(width, 1), ["jobs", "waiting"], ["state_value"])
    return actor, TensorDictSequential(encoder(), value, selected_out_keys=["state_value"])


def at_random(state: TensorDictBase) -> TensorDictBase:
    job = MaskedCategorical(probs=state["waiting"].float()).sample()
    is_able = of_job(state["durations"], job) > 0
    return state.update({"job": job, "machine": MaskedCategorical(probs=is_able.float()).sample()})


def smiths_rule(state: TensorDictBase) -> TensorDictBase:
    """The job of most weight for its shortest duration (Smith 1956), where it would end first."""
    durations = state["durations"].where(state["durations"] > 0, torch.inf)
    job = MaskedCategorical(state["weights"] / durations.amin(-1), mask=state["waiting"]).mode
    machine = (state["backlog"] + of_job(durations, job)).argmin(-1)
    return state.update({"job": job, "machine": machine})


def main(settings: Settings) -> None:
    workshop = partial(Workshop, settings.jobs, settings.machines, device=settings.device)
    env = workshop(settings.envs, settings.seed)
    actor, critic = (net.to(settings.device) for net in networks(settings.machines, settings.width))

    # Episodes differ in length, so a batch of them is padded. The networks are NaN on zeros, and
    # so get a copy of a real step in each padded one's place.
    by_episode = partial(split_trajectories, prefix="collector")
    estimator = GAE(gamma=settings.gamma, lmbda=0.7, value_network=critic, fill="copy")
    loss = ClipPPOLoss(
        actor, critic, entropy_coeff=settings.entropy_coeff, normalize_advantage=True, fill="copy"
    )
    if settings.evaluate:
        load_weights(loss, settings.evaluate)
    else:
        report = Report("ppo", settings, lambda: episode_returns(workshop(200, 10_000), actor))
        train_on_policy(env, actor, estimator, loss, settings, report, by_episode, keep_rows=True)
    export(actor, env, settings.export)

    for name, policy in {
        "random legal": at_random,
        "Smith's rule": smiths_rule,
        "greedy": actor,
    }.items():
        print(f"{name} return: {mean_return(workshop(1000, 10_000), policy):.2f}")


if __name__ == "__main__":
    main(parse(Settings()))
